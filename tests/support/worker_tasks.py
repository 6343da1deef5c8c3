"""The tasks of the workers' tests. A project's `proj.py` ends with this text."""

import os
import signal
import time
from dataclasses import asdict
from pathlib import Path

from celery import Task, chord, current_app, shared_task, signals
from celery.exceptions import Ignore, Reject
from recording import record

from celery_taskq_beat.worker.current_fire import current_fire

current_app.conf.update(task_track_started=True, worker_lost_wait=0.5)


def note_run(**fields):
    fire = current_fire()
    record(fire=fire and asdict(fire), **fields)


def is_first_time(task):
    marker = Path(f"seen-{task.request.id}")
    return not marker.exists() and not marker.touch()


@signals.task_failure.connect
@signals.task_revoked.connect
def note_signal(signal, task_id=None, request=None, **_):
    record("signal", name=signal.name, id=task_id or request.id)


@shared_task(name="add")
def add(*numbers):
    note_run()
    return sum(sum(each) if isinstance(each, list) else each for each in numbers)


@shared_task(name="boom")
def boom(*_):
    note_run()
    raise ValueError("no\x00 good " + "x" * 5000)


@shared_task(name="flaky", bind=True)
def flaky(self, countdown=0):
    note_run()
    if self.request.retries < 2:
        raise self.retry(countdown=countdown, **({"headers": {}} if self.request.retries else {}))
    return "at last"


@shared_task(name="gated", acks_late=True)
def gated(gate):
    note_run()
    while not Path(gate).exists():
        time.sleep(0.05)
    return "through"


@shared_task(name="spin")
def spin(gate):
    note_run()
    while not Path(gate).exists():
        pass


@shared_task(name="ignoring")
def ignoring():
    note_run()
    raise Ignore


@shared_task(name="rejecting", bind=True, acks_late=True)
def rejecting(self, requeue):
    note_run()
    if is_first_time(self):
        raise Reject("not now", requeue=requeue)


@shared_task(name="parent", bind=True)
def parent(self):
    note_run()
    return add.apply_async((1,), headers=self.request.headers).id


@shared_task(name="replacing", bind=True)
def replacing(self, *_, how):
    note_run()
    ways = {
        "task": add.s(5),
        "chord": chord([add.s(1), add.s(2) | add.s(1)], add.s(1)),
        "failure": boom.s() | add.s(),
    }
    return self.replace(ways[how])


def die_once(self):
    note_run()
    if is_first_time(self):
        time.sleep(0.3)  # The pool must hear that the task was accepted.
        os.kill(os.getpid(), signal.SIGKILL)


for name, options in {
    "dying": {},
    "dying_requeued": {"acks_late": True, "reject_on_worker_lost": True},
    "dying_retried": {"retry_on_worker_lost": True, "default_retry_delay": 0.1},
}.items():
    current_app.task(name=name, bind=True, **options)(die_once)


class Lonely(Task):
    admits_calls, singleton, max_pending, unique_for = True, True, None, None


if current_app.conf.get("taskq_url"):
    current_app.task(name="lonely", base=Lonely)(note_run)
