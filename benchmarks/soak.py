"""Beats, workers, a database and a broker under faults: each fire runs once, and nothing grows.

It starts servers of its own. Redis runs without persistence, so it forgets all at each restart.
The one exception is a run that a killed worker had claimed and not reported: it reads `lost`, or
with late acknowledgement starts again. One one-off in a hundred retries once. If the broker forgets
that retry or does not take it, the fire must read `lost` or `failed`.
"""

import math
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from celery import Celery

from benchmarks.harness.mayhem import Fleet, Mayhem
from benchmarks.harness.report import Figure, main, progress
from benchmarks.harness.vitals import Vitals
from celery_taskq_beat import CronScheduleSpec, OneOff, create_schedules, schedule_many
from tests.support.databases import execute, migrate
from tests.support.project import Project
from tests.support.servers import SERVERS

SIZES = {"fires": 100_000, "faults": 200, "seconds": 300}
PERIOD = 5  # seconds between a schedule's slots
PATIENCE = 120  # seconds with no progress after which the rest is lost: longer than any lease
UNREPORTED = 20  # seconds for which faults of the store may keep a worker from reporting a run
RETRIES_ONCE = "-retries"

SOURCE = f"""
import logging, os, time
from celery_taskq_beat import current_fire

RAN = os.open("ran.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
for name in ("celery.app.trace", "celery.worker.strategy"):  # Their lines cost as much as a run.
    logging.getLogger(name).setLevel(logging.WARNING)

@app.task(name="bill", bind=True)
def bill(self, name):
    fire, retries = current_fire(), self.request.retries
    fields = (name, fire.slot.timestamp(), retries, time.time(), fire.id, os.getppid())
    os.write(RAN, " ".join(map(str, fields)).encode() + b"\\n")
    if name.endswith({RETRIES_ONCE!r}) and not retries:
        raise self.retry(countdown=1)
"""
QUICKER_ROUNDS = """
from datetime import timedelta
from celery_taskq_beat.rules import healing

healing.ROUND = timedelta(seconds={})
"""


def add_options(parser):
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--database", choices=["postgresql", "mysql"], default="postgresql")
    parser.add_argument("--broker", choices=["rabbitmq", "redis"], default="rabbitmq")
    parser.add_argument("--acks", choices=["early", "late"], default="late")
    parser.add_argument("--round", type=float, default=0, help="seconds, to heal sooner than usual")
    parser.add_argument("--keep", default="", metavar="FOLDER", help="a new folder for the logs")


def measure(options):
    rng = random.Random(options.seed)
    with ExitStack() as stack:
        folder = options.keep or stack.enter_context(tempfile.TemporaryDirectory(prefix="taskq-"))
        database = stack.enter_context(SERVERS[options.database]())
        broker = stack.enter_context(SERVERS[options.broker]())
        migrate(database.url)
        project = stack.enter_context(closing(Project(Path(folder).absolute())))
        source = SOURCE + (QUICKER_ROUNDS.format(options.round) if options.round else "")
        acks_late = options.acks == "late"
        fleet = Fleet(project, source, database, broker, acks_late=acks_late)
        stack.callback(fleet.close)
        start = datetime.now(UTC).replace(microsecond=0)
        start += timedelta(seconds=2 + options.fires // 8000)
        due = _store_the_work(database.url, start, options, rng)
        progress(f"soak: {len(due):,} fires and {options.faults} faults in {options.seconds} s")
        with Vitals(fleet) as vitals:
            mayhem = Mayhem(fleet, rng, project.folder / "faults.txt")
            mayhem.run(options.faults, start.timestamp(), options.seconds)
            progress("soak: the faults are over; waiting for the last runs")
            _wait_for_the_rest(len(due), database.url, fleet)
        runs = _read_runs(project.folder / "ran.txt")
        yield from _tally(runs, due, database.url, fleet.kills, acks_late)
        kinds = ", ".join(f"{count} {kind}" for kind, count in mayhem.done.most_common())
        yield Figure("faults", mayhem.done.total(), "", at_least=options.faults, note=kinds)
        [(resent,)] = execute(database.url, "SELECT count(*) FROM taskq_fires WHERE copy > 1")
        yield Figure("fires that were sent again", resent, "")
        yield Figure("processes that ended by themselves", len(fleet.ended()), "", at_most=0)
        yield Figure("workers that crashed in Celery's own code", fleet.crashes, "")
        yield from vitals.figures()
        yield Figure("from the first slot to the end", time.time() - start.timestamp(), "s")


def _store_the_work(url, start, options, rng):
    """Half of it is schedules, and half one-offs. Gives each fire's name and instant."""
    slots = max(1, options.seconds // PERIOD)
    firsts = {
        f"schedule-{number}": start + timedelta(seconds=number % PERIOD)
        for number in range(options.fires // 2 // slots)
    }
    # Whole seconds make batches, in the middle of which a fault can land.
    instants = {
        f"once-{number}{ending}": start + timedelta(seconds=rng.randrange(options.seconds))
        for number in range(options.fires - slots * len(firsts))
        for ending in ["" if number % 100 else RETRIES_ONCE]
    }
    with closing(Celery("proj", set_as_current=False)) as app:
        app.conf.taskq_url = url
        bill = app.signature("bill")
        one_offs = [OneOff(bill, [name], run_at=at, run_key=name) for name, at in instants.items()]
        schedule_many(one_offs, app=app)
        handles = create_schedules(
            (
                CronScheduleSpec(
                    bill, PERIOD, name=name, args=[name], start_at=first, max_runs=slots
                )
                for name, first in firsts.items()
            ),
            app=app,
        )
    return {(name, at.timestamp()) for name, at in instants.items()} | {
        (handle.name, handle.next_slot.timestamp() + PERIOD * n)
        for handle in handles
        for n in range(slots)
    }


class Run(NamedTuple):
    name: str
    slot: float
    retries: int
    at: float
    fire_id: str
    worker_pid: int

    @property
    def work(self):
        return self.name, self.slot


def _read_runs(file):
    kinds = Run.__annotations__.values()
    return [
        Run(*(kind(field) for kind, field in zip(kinds, line.split(), strict=True)))
        for line in file.read_text().split("\n")[:-1]
    ]


def _wait_for_the_rest(count, url, fleet):
    """Until every fire has ended, and no copy is left that could run a second time."""
    before = give_up = None
    while True:
        [counts] = execute(url, "SELECT count(*), count(finished_at) FROM taskq_fires")
        if counts != before:
            before, give_up = counts, time.monotonic() + PATIENCE
        elif time.monotonic() > give_up or (min(counts) >= count and fleet.is_idle()):
            return
        time.sleep(2)


def _tally(runs, due, url, kills, acks_late):
    by_attempt = defaultdict(list)
    for run in runs:
        by_attempt[run.work, run.retries].append(run)
    killed_at = {pid: at for _, pid, at in kills}
    killed = {name for name, _, _ in kills}
    unusual = execute(
        url,
        "SELECT id, coalesce(name, run_key), state, worker, started_at FROM taskq_fires"
        " WHERE state <> 'succeeded'",
    )
    cut_off = [row for row in unusual if row[2] == "lost" and row[3] in killed and row[4]]
    retried = {run.fire_id for run in runs if run.name.endswith(RETRIES_ONCE)}
    forgotten = [row for row in unusual if row[2] in ("lost", "failed") and row[0] in retried]
    unexplained = [row for row in unusual if row not in cut_off and row not in forgotten]

    ran, ran_ids = {run.work for run in runs}, {run.fire_id for run in runs}
    never_ran = Counter(name for name, _ in due - ran)
    lost = never_ran - Counter(row[1] for row in cut_off if row[0] not in ran_ids)

    def was_cut_off(run):
        return acks_late and killed_at.get(run.worker_pid, math.inf) - run.at < UNREPORTED

    repeated = [each for each in by_attempt.values() if len(each) > 1]
    twice = [each for each in repeated if sum(not was_cut_off(run) for run in each) > 1]

    def none_of(name, found, count=None):
        note = f"such as {next(iter(found))}" if found else ""
        return Figure(name, len(found) if count is None else count, "", at_most=0, note=note)

    yield Figure("fires", len(due), "")
    yield none_of("lost", lost, lost.total())
    yield none_of("run twice", twice)
    yield none_of("run early", [run for run in runs if run.at < run.slot])
    yield none_of("run though never due", ran - due)
    yield none_of("left in a wrong state", unexplained)
    note = f"{never_ran.total() - lost.total()} of them before their task began"
    yield Figure("cut off by a kill, and read lost", len(cut_off), "", note=note)
    yield Figure("cut off by a kill, and started again", len(repeated) - len(twice), "")
    yield Figure("lost their retry, and say so", len(forgotten), "")


if __name__ == "__main__":
    main(sys.modules[__name__])
