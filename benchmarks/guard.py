"""What the guard costs: a worker's rate on a full queue of empty tasks, as fires and without."""

import sys
import tempfile
import time
from contextlib import ExitStack, closing
from statistics import median

import psutil
from celery import Celery

from benchmarks.harness.report import Figure, main, progress
from celery_taskq_beat.store.engine.database import Database, parse_url
from tests.support import services
from tests.support.brokers import ScratchBroker
from tests.support.databases import execute, migrate, scratch_database
from tests.support.fires import Outbox
from tests.support.project import Project
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

SIZES = {"tasks": 3000}
# The pool, its concurrency, and the seconds that a round trip to the store takes.
SETTINGS = {
    "prefork-2": ("prefork", 2, 0),
    "prefork-4": ("prefork", 4, 0),
    "prefork-4-far": ("prefork", 4, 0.002),
    "threads": ("threads", 4, 0),
    "gevent": ("gevent", 20, 0),
}

SOURCE = """
import os

from celery.signals import worker_init

if os.environ.get("WITHOUT_GUARD"):
    assert worker_init.disconnect(dispatch_uid="celery_taskq_beat.worker")


@app.task(name="nothing")
def nothing():
    pass


@app.task(name="twice", bind=True)
def twice(self, is_last=False):
    if not self.request.retries:
        raise self.retry(exc=ConnectionError("Try again."), countdown=0)
    if is_last:
        record()
"""


def add_options(parser):
    parser.add_argument("--pools", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--worker-broker", choices=["redis", "rabbitmq"], default="redis")


class Bench:
    """A worker with a queue of its own."""

    def __init__(self, stack, store_url, broker_kind, pool, concurrency, distance, **env):
        broker = stack.enter_context(closing(ScratchBroker(services.require(broker_kind))))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        far_url = store_url
        if distance:
            far_url = stack.enter_context(closing(Proxy(store_url, delay=distance))).url
        self.project = stack.enter_context(closing(Project(folder, env=env)))
        self.project.write(SOURCE, **broker.settings, taskq_url=far_url)
        options = {"pool": pool, "concurrency": concurrency, "wait": False}
        self.worker = self.project.worker("--loglevel=WARNING", **options)
        self.app = stack.enter_context(Celery(set_as_current=False))
        self.app.conf.update(broker.settings)
        database = stack.enter_context(closing(Database(parse_url(store_url))))
        self.outbox = stack.enter_context(closing(Outbox(self.app, database)))
        self._store_url = store_url
        (self.others if env else self.fires)(1)

    def others(self, count, task="nothing"):
        return self._cost(count, task, lambda: [self.app.send_task(task) for _ in range(count)])

    def fires(self, count, task="nothing"):
        cost = self._cost(count, task, lambda: self.outbox.flood(task, count))
        unfinished = "SELECT count(*) FROM taskq_fires WHERE state != 'succeeded'"
        wait_until(lambda: execute(self._store_url, unfinished) == [(0,)], "all to be recorded")
        return cost

    def _cost(self, count, task, send):
        """Microseconds for each task: on the clock, and of CPU in the main process and the pool."""
        marks, process = len(self.project.runs()), psutil.Process(self.worker.pid)
        self.worker.freeze()
        send()
        self.app.send_task("note" if task == "nothing" else task, [True])
        before = _clocks(process)
        self.worker.thaw()
        ended = self.project.wait_for_runs(marks + 1, timeout=600)[-1].at
        after = ended, *_clocks(process)[1:]
        return [(late - early) * 1e6 / count for early, late in zip(before, after, strict=True)]


def _clocks(worker):
    pool = sum(sum(child.cpu_times()[:2]) for child in worker.children())
    return time.time(), sum(worker.cpu_times()[:2]), pool


def measure(options):
    for name in options.pools:
        progress(name)
        with ExitStack() as stack:
            url = stack.enter_context(scratch_database("postgresql"))
            migrate(url)
            bench = Bench(stack, url, options.worker_broker, *SETTINGS[name])
            rounds = [
                (bench.others(options.tasks), bench.fires(options.tasks))
                for _ in range(options.repeats)
            ]
            if name == "prefork-2":
                bare = Bench(stack, url, options.worker_broker, *SETTINGS[name], WITHOUT_GUARD="1")
                ratio = median(
                    bench.others(options.tasks)[1] / bare.others(options.tasks)[1] for _ in rounds
                )
                yield Figure("CPU for another task, guard / none", ratio, "x", at_most=1.05)
                count = max(1, options.tasks // 3)
                ratio = median(
                    bench.others(count, "twice")[0] / bench.fires(count, "twice")[0] for _ in rounds
                )
                yield Figure("tasks that retry once: rate, fires / plain", ratio, "x")
        ratios = [plain[0] / fires[0] for plain, fires in rounds]
        rate = 1e6 / median(fires[0] for _, fires in rounds)
        note = f"{rate:,.0f} fires a second; rounds: {min(ratios):.2f} to {max(ratios):.2f}"
        floor = 0.7 if name in ("prefork-2", "prefork-4") else None
        yield Figure(f"{name}: rate, fires / plain", median(ratios), "x", at_least=floor, note=note)
        plain, fires = (median(each[kind][1] for each in rounds) for kind in (0, 1))
        in_pool = (f"{median(each[kind][2] for each in rounds):.0f} us" for kind in (0, 1))
        note = f"{plain:.0f} us against {fires:.0f} us; in the pool, {' against '.join(in_pool)}"
        yield Figure(f"{name}: main process's CPU, plain / fires", plain / fires, "x", note=note)


if __name__ == "__main__":
    main(sys.modules[__name__])
