"""Beats, a database and RabbitMQ under faults: every fire must run, once, and nothing may grow.

It starts servers of its own. Redis would not do: Celery pops a message before it has it, so a cut
connection can lose one that beat has delivered.
"""

import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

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
PATIENCE = 75  # seconds with no new run after which the rest is lost: longer than any lease

SOURCE = """
import os, time
from celery_taskq_beat import current_fire

RAN = os.open("ran.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

@app.task(name="bill", bind=True)
def bill(self, name):
    slot, copy = current_fire().slot.timestamp(), self.request.headers["taskq_copy"]
    os.write(RAN, f"{name} {slot!r} {copy} {time.time()!r}\\n".encode())
"""


def add_options(parser):
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--database", choices=["postgresql", "mysql"], default="postgresql")
    parser.add_argument("--keep", default="", metavar="FOLDER", help="a new folder for the logs")


def measure(options):
    rng = random.Random(options.seed)
    with ExitStack() as stack:
        folder = options.keep or stack.enter_context(tempfile.TemporaryDirectory(prefix="taskq-"))
        database = stack.enter_context(SERVERS[options.database]())
        broker = stack.enter_context(SERVERS["rabbitmq"]())
        migrate(database.url)
        project = stack.enter_context(closing(Project(Path(folder).absolute())))
        fleet = stack.enter_context(closing(Fleet(project, SOURCE, database, broker)))
        start = datetime.now(UTC).replace(microsecond=0)
        start += timedelta(seconds=2 + options.fires // 8000)
        due = _store_the_work(database.url, start, options, rng)
        progress(f"soak: {len(due):,} fires and {options.faults} faults in {options.seconds} s")
        records = Records(project.folder / "ran.txt")
        with Vitals(fleet) as vitals:
            mayhem = Mayhem(fleet, rng, project.folder / "faults.txt")
            mayhem.run(options.faults, start.timestamp(), options.seconds)
            progress("soak: the faults are over; waiting for the last runs")
            _wait_for_the_rest(records, due, database.url, fleet)
        yield from _tally(records.read(), due)
        kinds = ", ".join(f"{count} {kind}" for kind, count in mayhem.done.most_common())
        yield Figure("faults", mayhem.done.total(), "", at_least=options.faults, note=kinds)
        [(resent,)] = execute(database.url, "SELECT count(*) FROM taskq_fires WHERE copy > 1")
        yield Figure("fires that were sent again", resent, "")
        yield Figure("processes that ended by themselves", len(fleet.ended()), "", at_most=0)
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
        f"once-{number}": start + timedelta(seconds=rng.randrange(options.seconds))
        for number in range(options.fires - slots * len(firsts))
    }
    with closing(Celery("proj", set_as_current=False)) as app:
        app.conf.taskq_url = url
        bill = app.signature("bill")
        schedule_many([OneOff(bill, [name], run_at=at) for name, at in instants.items()], app=app)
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


class Records:
    """What the tasks wrote: each run's name, slot, copy and time."""

    def __init__(self, file):
        self._file = file

    @property
    def size(self):
        return self._file.stat().st_size

    def read(self):
        lines = self._file.read_text().split("\n")[:-1]
        return [(name, *map(float, numbers)) for name, *numbers in map(str.split, lines)]


def _wait_for_the_rest(records, due, url, fleet):
    """Until every fire has run, and no copy is left that could run a second time."""
    size = give_up = None
    while True:
        if size != records.size:
            size, give_up = records.size, time.monotonic() + PATIENCE
        elif time.monotonic() > give_up or (
            due <= {run[:2] for run in records.read()}
            and not execute(url, "SELECT 1 FROM taskq_fires WHERE state = 'unsent' LIMIT 1")
            and fleet.is_idle()
        ):
            return
        time.sleep(1)


def _tally(runs, due):
    counts = Counter(run[:2] for run in runs)
    twice = {fire for fire, count in counts.items() if count > 1}
    same = {run[:3] for run, n in Counter(run[:3] for run in runs).items() if n > 1}
    yield Figure("fires", len(due), "")
    lost = sorted(due - counts.keys())
    yield Figure("lost", len(lost), "", at_most=0, note=f"such as {lost[0]}" if lost else "")
    note = f"{len(same)} as a redelivery of one copy; such as {min(twice)}" if twice else ""
    yield Figure("run twice", len(twice), "", at_most=0, note=note)
    yield Figure("run early", sum(at < slot for _, slot, _, at in runs), "", at_most=0)
    yield Figure("run though never due", len(counts.keys() - due), "", at_most=0)


if __name__ == "__main__":
    main(sys.modules[__name__])
