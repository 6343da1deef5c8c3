"""What the guard costs: statements for a fire, and a worker's CPU time for other tasks."""

import sys
import tempfile
from contextlib import ExitStack, closing
from statistics import median

import psutil
from celery import Celery

from benchmarks.harness.report import Figure, main, progress
from celery_taskq_beat.store.database import Database, parse_url
from tests.support import services
from tests.support.brokers import ScratchBroker
from tests.support.databases import migrate, scratch_database
from tests.support.fires import Outbox
from tests.support.project import Project

SIZES = {"tasks": 2000}

SOURCE = """
import os

from celery.signals import worker_init
from sqlalchemy import Engine, event

statements = []
event.listen(Engine, "before_cursor_execute", lambda *_: statements.append(None))

if os.environ.get("WITHOUT_GUARD"):
    assert worker_init.disconnect(dispatch_uid="celery_taskq_beat.worker")


@app.task(name="nothing")
def nothing():
    pass


@app.task(name="mark")
def mark():
    record(statements=len(statements))
"""


class Bench:
    """A solo worker with a queue of its own, so that all its work is in one process."""

    def __init__(self, stack, store_url, **env):
        broker = stack.enter_context(closing(ScratchBroker(services.require("redis"))))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self.project = stack.enter_context(closing(Project(folder, env=env)))
        self.project.write(SOURCE, **broker.settings, taskq_url=store_url)
        self.worker = self.project.worker("--loglevel=WARNING", wait=False)
        self.app = stack.enter_context(Celery(set_as_current=False))
        self.app.conf.update(broker.settings)
        database = stack.enter_context(closing(Database(parse_url(store_url))))
        self.outbox = stack.enter_context(closing(Outbox(self.app, database)))

    def others(self, count):
        return self._cost(count, lambda: self.app.send_task("nothing"))

    def fires(self, count):
        return self._cost(count, lambda: self.outbox.fire("nothing"))

    def _cost(self, count, send):
        """Microseconds of CPU and statements for each task, with all of them queued beforehand."""
        before = self._mark()
        self.worker.freeze()
        for _ in range(count):
            send()
        self.worker.thaw()
        return [(end - start) / count for start, end in zip(before, self._mark(), strict=True)]

    def _mark(self):
        marks = len(self.project.runs())
        self.app.send_task("mark")
        statements = self.project.wait_for_runs(marks + 1, timeout=600)[-1].statements
        return sum(psutil.Process(self.worker.pid).cpu_times()[:2]) * 1e6, statements


def measure(options):
    with ExitStack() as stack:
        url = stack.enter_context(scratch_database("postgresql"))
        migrate(url)
        plain, guarded = Bench(stack, url, WITHOUT_GUARD="1"), Bench(stack, url)
        rounds = []
        for number in range(options.repeats):
            progress(f"other tasks, round {number + 1}")
            rounds.append((plain.others(options.tasks), guarded.others(options.tasks)))
        progress("fires")
        guarded.fires(1)
        fire_cpu, fire_statements = guarded.fires(options.tasks)
    ratios = [ours[0] / theirs[0] for theirs, ours in rounds]
    spread = f"rounds: {min(ratios):.2f} to {max(ratios):.2f}"
    yield Figure("statements for a fire", fire_statements, "", at_most=2)
    yield Figure("statements for another task", max(ours[1] for _, ours in rounds), "", at_most=0)
    yield Figure("CPU for a task, no guard", median(theirs[0] for theirs, _ in rounds), "us")
    yield Figure(
        "CPU for another task, guard / none", median(ratios), "x", at_most=1.05, note=spread
    )
    yield Figure("CPU for a fire", fire_cpu, "us")


if __name__ == "__main__":
    main(sys.modules[__name__])
