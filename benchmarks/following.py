"""`taskq_follow`, beside django-celery-beat's own scheduler on the same rows.

The rows are daily intervals, and half of them share one `IntervalSchedule`, which is shortened to
make the burst. Edits are the statements that the ORM would run.
"""

import statistics
import sys
import time
from datetime import UTC, datetime
from typing import NamedTuple

from benchmarks.harness.contenders import DJANGO, TASKQ
from benchmarks.harness.report import Figure, main, progress
from benchmarks.harness.slots import slot_after
from benchmarks.harness.stage import stage, with_enough_lead
from tests.support import django_beat
from tests.support.databases import execute, migrate
from tests.support.waiting import wait_until

SIZES = {"rows": 20_000, "due": 10_000}
PATIENCE = 8  # seconds of the peer's burst, from which the rest is projected
STEADY = 20  # rows that fire every second, at different moments
TASKS = "django_celery_beat_periodictask"
INTERVALS = "django_celery_beat_intervalschedule"
DAILY, BURST, EVERY_SECOND, OVERDUE = range(1, 5)  # ids of intervals

_ADD = f"""
INSERT INTO {TASKS} (
    name, task, args, kwargs, headers, queue, interval_id, enabled, one_off, description,
    total_run_count, date_changed, last_run_at
)
SELECT
    CAST(:kind AS text) || n, 'note', '[' || n || ']', '{{}}', '{{}}', :queue, :interval, true,
    false, '', 1, now(), CAST(:last_run AS timestamptz) + n * CAST(:apart AS interval)
FROM generate_series(1, CAST(:count AS integer)) AS n
"""
_MARK = """
INSERT INTO django_celery_beat_periodictasks VALUES (1, clock_timestamp())
ON CONFLICT (ident) DO UPDATE SET last_update = clock_timestamp()
"""


class Timings(NamedTuple):
    ready: float  # from the start of the process until the table's last rows fire
    edit: float
    burst: float
    sent: int
    restart: float = 0
    late: float = 0  # the worst of the steady rows, during the edits


class Run:
    def __init__(self, on, options):
        self.on, self.options = on, options
        self.last_run = int(time.time()) - 3600
        django_beat.set_up(on.project, on.url)
        for interval, seconds in enumerate((86400, 86400, 1, 3000), DAILY):
            execute(on.url, f"INSERT INTO {INTERVALS} VALUES ({interval}, {seconds}, 'seconds')")
        self._add("edited", options.repeats, DAILY)
        self._add("default", options.due, BURST)
        self._add("idle", max(options.rows - options.due - options.repeats - STEADY, 0), DAILY)
        self._add("steady", STEADY, EVERY_SECOND, apart=f"{1 / STEADY} seconds")
        execute(on.url, _MARK)
        execute(on.url, "ANALYZE")

    def _add(self, kind, count, interval, apart="0"):
        given = {"kind": kind, "count": count, "interval": interval, "apart": apart}
        last_run = datetime.fromtimestamp(self.last_run, UTC)
        execute(
            self.on.url, _ADD, given | {"queue": self.on.broker.queue(kind), "last_run": last_run}
        )

    def _until_sent(self, queue, cause):
        """Gives what `cause()` does, and the seconds from its end until a message is there."""
        self.on.broker.purge(queue)
        with self.on.broker.gauge(queue) as queued:
            result, started = cause(), time.monotonic()
            wait_until(queued, f"a message in {queue}", timeout=900, interval=0.01)
            return result, time.monotonic() - started

    def start(self, contender):
        beat = self.on.project.beat
        return self._until_sent("steady", lambda: beat(scheduler=contender.scheduler, wait=False))

    def change(self, *statements):
        for statement in (*statements, _MARK):
            execute(self.on.url, statement)

    def edit(self, number):
        """Gives a row an interval by which it is overdue."""
        edit = f"UPDATE {TASKS} SET interval_id = {OVERDUE} WHERE name = 'edited{number + 1}'"
        return self._until_sent("edited", lambda: self.change(edit))[1]

    def burst(self, lead, patience):
        slot = slot_after(lead)
        self.change(
            f"UPDATE {TASKS} SET enabled = false WHERE interval_id = {EVERY_SECOND}",
            f"UPDATE {INTERVALS} SET every = {slot - self.last_run} WHERE id = {BURST}",
        )
        return slot, self.on.time_burst(slot, self.options.due, patience=patience)

    def count(self, table, condition):
        return execute(self.on.url, f"SELECT count(*) FROM {table} WHERE {condition}")[0][0]


def _ours(options, lead):
    with stage(options) as on:
        run = Run(on, options)
        migrate(on.url)
        on.write(taskq_follow="django-celery-beat")
        beat, ready = run.start(TASKQ)
        beat.terminate()
        _, restart = run.start(TASKQ)
        time.sleep(2)
        since, edits = datetime.now(UTC), []
        for number in range(options.repeats):
            edits.append(run.edit(number))
            time.sleep(0.5)
        late = "SELECT max(sent_at - slot) FROM taskq_fires WHERE name LIKE 'steady%' AND slot > :t"
        worst = execute(on.url, late, {"t": since})[0][0].total_seconds()
        slot, burst = run.burst(lead, patience=600)
        wait_until(
            lambda: (
                run.count(TASKS, f"interval_id = {BURST} AND total_run_count = 2") == options.due
            )
        )
        written = max(time.time() - slot, burst.seconds)
        return Timings(ready, statistics.median(edits), written, burst.sent, restart, worst)


def _theirs(options):
    with stage(options) as on:
        run = Run(on, options)
        _, ready = run.start(DJANGO)
        edit = run.edit(0)
        # It needs about as long to notice the burst's change as it did for that edit.
        return Timings(ready, edit, *run.burst(1.2 * edit + 3, PATIENCE)[1])


def measure(options):
    progress(f"taskq following {options.rows:,} rows")
    ours = with_enough_lead(lambda lead: _ours(options, lead), 3 + options.due * 0.0008)
    progress(f"{DJANGO.name} on {options.rows:,} rows")
    theirs = _theirs(options)
    projected = f"projected from the first {theirs.sent:,}" if theirs.sent < options.due else ""
    for label, mine, peers, note in [
        ("ready, first start", ours.ready, theirs.ready, ""),
        ("ready, restart", ours.restart, theirs.ready, "every start is the same"),
        ("one edit takes effect", ours.edit, theirs.edit, ""),
        ("burst, sent and written back", ours.burst, theirs.burst, f"only sent; {projected}"),
    ]:
        yield Figure(f"{label}: taskq", mine, "s")
        yield Figure(f"{label}: {DJANGO.name}", peers, "s", note=note)
        yield Figure(f"{label}: ratio", peers / mine, "x", at_least=10)
    yield Figure("another schedule's worst lateness meanwhile", ours.late * 1000, "ms", at_most=100)


if __name__ == "__main__":
    main(sys.modules[__name__])
