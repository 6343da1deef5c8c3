"""One-offs: a burst of them, the cost of storing them, and beat beside a million pending."""

import json
import statistics
import sys
import time
from datetime import UTC, datetime, timedelta

import redis
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from benchmarks.harness.contenders import REDBEAT, declared_burst, redbeat_saves_per_second
from benchmarks.harness.report import Figure, main, progress
from benchmarks.harness.rows import clone_rows
from benchmarks.harness.stage import medians, seconds_of, stage
from celery_taskq_beat import OneOff, schedule_many, schedule_once
from celery_taskq_beat.store import tables
from celery_taskq_beat.store.engine.database import parse_url

SIZES = {"due": 10_000, "calls": 2_000, "pending": 1_000_000, "lone": 200}
NEXT_YEAR = datetime.now(UTC) + timedelta(days=365)


def measure(options):
    yield from _burst(options)
    yield from _one_call(options)
    yield from _in_bulk(options)
    yield from _many_pending(options)


def _store(note, count, run_at):
    calls = (OneOff(note, args=[n], run_at=run_at, run_key=f"key-{n}") for n in range(count))
    schedule_many(calls, app=note.app)


def _burst(options):
    progress("a burst of one-offs")
    with stage(options) as on:
        note = on.producer()

        def store(slot):
            _store(note, options.due, datetime.fromtimestamp(slot, UTC))

        ours = medians(on.stored_burst(store, options.due) for _ in range(options.repeats)).seconds
    theirs = declared_burst(REDBEAT, options).seconds
    yield Figure("burst of one-offs", ours, "s")
    yield Figure("burst of RedBeat's entries", theirs, "s")
    yield Figure("burst: rate over RedBeat's", theirs / ours, "x", at_least=3)


def _one_call(options):
    """The two take turns, so that both meet the same disk and load."""
    progress("schedule_once beside a bare upsert")
    table = sa.Table(
        "deadlines",
        sa.MetaData(),
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("run_at", sa.DateTime(timezone=True), index=True),
        sa.Column("payload", sa.Text),
    )
    upsert = insert(table)
    upsert = upsert.on_conflict_do_update(
        index_elements=["key"],
        set_={"run_at": upsert.excluded.run_at, "payload": upsert.excluded.payload},
    )
    with stage(options) as on:
        note, engine = on.producer(), sa.create_engine(parse_url(on.url))
        table.create(engine)

        def bare(n):
            with engine.begin() as connection:
                connection.execute(
                    upsert, {"key": f"key-{n}", "run_at": NEXT_YEAR, "payload": "[]"}
                )

        def ours(n):
            schedule_once(note, n, run_at=NEXT_YEAR, run_key=f"key-{n}")

        turns = [(seconds_of(ours, n), seconds_of(bare, n)) for n in range(options.calls)]
        engine.dispose()
    once, baseline = map(statistics.median, zip(*turns, strict=True))
    yield Figure("schedule_once", once * 1000, "ms")
    yield Figure("a bare committed upsert", baseline * 1000, "ms")
    yield Figure("schedule_once over the upsert", once / baseline, "x", at_most=1.5)


def _in_bulk(options):
    def rate():
        with stage(options) as on:
            return options.due / seconds_of(_store, on.producer(), options.due, NEXT_YEAR)

    ours = statistics.median(rate() for _ in range(options.repeats))
    theirs = redbeat_saves_per_second(options)
    yield Figure("schedule_many", ours, "/s")
    yield Figure("RedBeat's saves", theirs, "/s")
    yield Figure("schedule_many: rate over RedBeat's", ours / theirs, "x", at_least=5)


def _many_pending(options):
    progress(f"beat with no one-offs, then {options.pending:,}")
    with stage(options) as on:
        note = on.producer()
        empty = on.idle_beat()
        _store(note, 1, NEXT_YEAR)
        clone_rows(
            on.url,
            tables.once,
            options.pending - 1,
            id=None,
            run_key="'pending-' || n",
            run_at="run_at + n * interval '1 second'",
            due_at="due_at + n * interval '1 second'",
        )
        full = on.idle_beat()
        lateness = _lateness(on, note, options.lone)
    yield Figure("beat's memory, with many pending", full.megabytes, "MB")
    yield Figure("  over that with none", full.megabytes / empty.megabytes, "x", at_most=1.05)
    yield Figure("requests in an idle tick", full.requests, "", at_most=empty.requests)
    yield Figure("the database's time in an idle tick", full.database_seconds * 1000, "ms")
    yield Figure("  with none pending", empty.database_seconds * 1000, "ms")
    percentiles = statistics.quantiles(lateness, n=100, method="inclusive")
    yield Figure("lateness of a lone one-off, least", min(lateness), "ms", at_least=0)
    yield Figure("lateness of a lone one-off, median", percentiles[49], "ms")
    yield Figure("lateness of a lone one-off, p99", percentiles[98], "ms", at_most=50)


def _lateness(on, note, count):
    """Milliseconds from each `run_at` until a waiting consumer has the message."""
    on.start_beat()
    first = time.time() + 3
    instants = [datetime.fromtimestamp(first + n * 0.061, UTC) for n in range(max(count, 2))]
    entries = [schedule_once(note, run_at=instant) for instant in instants]
    due = {entry.task_id: entry.run_at.timestamp() for entry in entries}
    lateness = []
    with redis.Redis.from_url(on.broker.url, socket_timeout=None) as client:
        for _ in entries:
            _, message = client.brpop(on.broker.queue(), timeout=30)
            lateness.append((time.time() - due[json.loads(message)["headers"]["id"]]) * 1000)
    return lateness


if __name__ == "__main__":
    main(sys.modules[__name__])
