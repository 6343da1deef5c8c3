"""A small Celery project on disk, run by real processes.

project.write(
    '''
    @app.task
    def bill(customer):
        record(customer=customer)

    app.conf.beat_schedule = {"often": {"task": "note", "schedule": 1, "args": [7]}}
    ''',
    **broker.settings,
    taskq_url=store_url,
)
beat, worker = project.beat(), project.worker()
run = project.wait_for_runs(1)[0]        # .task, .id, .args, .kwargs, .headers, .at, .pid
project.taskq("list", "--json").stdout

The source follows a prelude that defines `app`, `record` and `note`, a task that takes any
arguments and records its run. Every process is killed when the test ends.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent
from types import SimpleNamespace

from tests.support import recording
from tests.support.processes import Process
from tests.support.waiting import wait_until

BEAT_READY = "taskq ready"
WORKER_READY = " ready."
# Without cached bytecode, every start would take seconds.
_NOT_INHERITED = ("TASKQ_URL", "CELERY_", "DJANGO_SETTINGS_MODULE", "PYTHONDONTWRITEBYTECODE")

_PRELUDE = """\
from celery import Celery

from recording import record

app = Celery("proj")
app.conf.update({settings!r})


@app.task(name="note")
def note(*args, **kwargs):
    record()

"""


class Project:
    def __init__(self, folder, *, python=sys.executable, env=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.settings = {"broker_url": "memory://"}
        self.processes = []
        self.env = {"PYTHONUNBUFFERED": "1", "C_FORCE_ROOT": "1"} | (env or {})
        self._python = python
        shutil.copy(recording.__file__, self.folder)

    def write(self, source="", *, module="proj", **settings):
        """Writes `proj.py`. Settings add to those of earlier calls, and must be literals."""
        self.settings |= settings
        prelude = _PRELUDE.format(settings=self.settings)
        (self.folder / f"{module}.py").write_text(prelude + dedent(source))
        # Bytecode is matched by size and whole second, which a quick rewrite may not change.
        shutil.rmtree(self.folder / "__pycache__", ignore_errors=True)
        return self

    def beat(self, *arguments, scheduler="celery_taskq_beat.Scheduler", wait=True, **options):
        """With `scheduler=None` there is no `-S`. `wait` waits until ours is ready."""
        chosen = ["-S", scheduler] if scheduler else []
        beat = self.start("beat", "--loglevel=INFO", *chosen, *arguments, **options)
        return beat.wait_for_log(BEAT_READY) if wait else beat

    def worker(self, *arguments, pool="solo", concurrency=2, wait=True, **options):
        worker = self.start(
            "worker",
            "--loglevel=INFO",
            f"--pool={pool}",
            f"--concurrency={concurrency}",
            f"--hostname=worker{len(self.processes)}@test",
            "--without-mingle",
            "--without-gossip",
            "--without-heartbeat",
            *arguments,
            **options,
        )
        return worker.wait_for_log(WORKER_READY) if wait else worker

    def start(self, command, *arguments, module="proj", env=None):
        """Starts `celery -A proj COMMAND ARGUMENTS`, and returns its `Process`."""
        return self.spawn(command, "-m", "celery", "-A", module, command, *arguments, env=env)

    def spawn(self, name, *arguments, env=None):
        """Starts `python ARGUMENTS` in the project's folder, and returns its `Process`."""
        process = Process(
            [self._python, *arguments],
            self.folder / f"{name}-{len(self.processes)}.log",
            cwd=self.folder,
            env=self._environment(env),
        )
        self.processes.append(process)
        return process

    def taskq(self, *arguments, module="proj", **options):
        """Runs `celery -A proj taskq ARGUMENTS` to its end. With `check=False` it may fail."""
        return self.run("-m", "celery", "-A", module, "taskq", *arguments, **options)

    def python(self, source, **options):
        """Runs a script that starts with `from proj import *`."""
        return self.run("-c", f"from proj import *\n{dedent(source)}", **options)

    def run(self, *arguments, check=True, env=None, input="", timeout=120):
        """Runs `python ARGUMENTS`, and returns the `subprocess.CompletedProcess`."""
        done = subprocess.run(
            [self._python, *map(str, arguments)],
            cwd=self.folder,
            env=self._environment(env),
            input=input,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert not (check and done.returncode), f"{arguments} failed:\n{done.stdout}{done.stderr}"
        return done

    def runs(self, event="run", **fields):
        """What was recorded, oldest first, whose fields match. `event=None` takes every kind."""
        file = self.folder / recording.RUNS.name
        whole_lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
        wanted = fields | ({"event": event} if event else {})
        return [
            SimpleNamespace(**line)
            for line in map(json.loads, whole_lines)
            if all(line.get(name) == value for name, value in wanted.items())
        ]

    def wait_for_runs(self, count, event="run", *, timeout=60, **fields):
        def enough():
            runs = self.runs(event, **fields)
            return runs if len(runs) >= count else None

        return wait_until(enough, f"{count} of {event} {fields}", timeout=timeout, interval=0.1)

    def close(self):
        for process in self.processes:
            process.kill()

    def _environment(self, extra):
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)
        }
        return inherited | self.env | (extra or {})
