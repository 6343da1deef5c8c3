"""Resending and cancelling in bulk beside a loop, and what pauses and tag indexes cost a burst."""

import statistics
import sys
from contextlib import ExitStack

from benchmarks.harness.report import Figure, main, progress
from benchmarks.harness.rows import schedules_due
from benchmarks.harness.stage import seconds_of, stage
from celery_taskq_beat import (
    OneOff,
    cancel_many,
    cancel_scheduled,
    list_fires,
    pause,
    resend,
    resend_many,
    schedule_many,
)
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import tables
from tests.support.databases import execute
from tests.support.waiting import wait_until

SIZES = {"due": 10_000, "looped": 1_000}  # The loop's time is projected from that many calls.
INDEXES = [
    "taskq_fires_source",
    *(f"taskq_{table}_tag{n}" for table in ("schedules", "once", "fires") for n in (1, 2, 3)),
]


def add_options(parser):
    parser.add_argument("--no-bursts", action="store_true", help="only resending and cancelling")


def measure(options):
    with stage(options) as on:
        note = on.producer()
        on.closing(Runtime.of(note.app).database)
        yield from _beside_a_loop("cancel_many", options, *_cancel(options, note))
        yield from _beside_a_loop("resend_many", options, *_resend(options, on, note))
    if not options.no_bursts:
        yield from _bursts(options)


def _beside_a_loop(name, options, bulk, loop):
    projected = loop * options.due / options.looped
    note = f"{bulk:.2f} s, against {projected:.1f} s"
    yield Figure(f"{name} over a loop", bulk / projected, "x", at_most=0.1, note=note)


def _store(options, note, run_in):
    for tag, count in (("bulk", options.due), ("loop", options.looped)):
        schedule_many(
            OneOff(note, [n], run_in=run_in, run_key=f"{tag}{n}", tags=[tag]) for n in range(count)
        )


def _cancel(options, note):
    progress("cancelling")
    _store(options, note, run_in=3600)
    counts = []
    bulk = seconds_of(lambda: counts.append(cancel_many(tag="bulk", app=note.app)))
    keys = [f"loop{n}" for n in range(options.looped)]
    loop = seconds_of(lambda: counts.append(sum(cancel_scheduled(k, app=note.app) for k in keys)))
    if counts != [options.due, options.looped]:
        raise RuntimeError(f"These were cancelled: {counts}.")
    return bulk, loop


def _resend(options, on, note):
    """Both are timed until the last message is in the broker."""
    progress("resending")

    def wait_for(count):
        wait_until(lambda: on.queued() >= count, "the messages", timeout=300, interval=0.02)

    def in_bulk():
        resend_many(tag="bulk", app=note.app)
        wait_for(options.due)

    _store(options, note, run_in=0)
    on.start_beat()
    wait_for(options.due + options.looped)
    wait_until(lambda: not list(list_fires(state="unsent", limit=1, app=note.app)), "the outbox")
    seen_at = tables.fires.c.seen_at
    failed = {"state": "failed", "started_at": seen_at, "finished_at": seen_at}
    execute(on.url, tables.fires.update().values(failed))
    ids = [fire.id for fire in list_fires(tag="loop", app=note.app)]
    on.broker.purge()
    bulk = seconds_of(in_bulk)
    loop = seconds_of(lambda: [resend(fire_id, app=note.app) for fire_id in ids])
    if on.queued() != options.due + options.looped:
        raise RuntimeError(f"{on.queued()} messages were sent.")
    return bulk, loop


def _bursts(options):
    """Each kind has a store of its own, and they take turns."""
    kinds = {
        "untagged, no indexes": ([], _drop_indexes),
        "untagged": ([], None),
        "tagged, no indexes": (["paid"], _drop_indexes),
        "tagged": (["paid"], None),
        "beside a pause": ([], lambda on, note: _pause_another(note, options.due)),
    }
    times = {kind: [] for kind in kinds}
    with ExitStack() as stack:
        stores = {}
        for kind, (tags, prepare) in kinds.items():
            on = stack.enter_context(stage(options))
            note = on.producer()
            on.closing(Runtime.of(note.app).database)
            if prepare:
                prepare(on, note)
            due = schedules_due(note, options.due, lambda n, tags=tags: {"args": [n], "tags": tags})
            stores[kind] = (on, due)
        for _ in range(options.repeats):
            for kind, (on, store) in stores.items():
                progress(f"a burst, {kind}")
                times[kind].append(on.stored_burst(store, options.due).seconds)
    median = {kind: statistics.median(runs) for kind, runs in times.items()}
    for name, kind, base in (
        ("burst, over one without the indexes", "untagged", "untagged, no indexes"),
        ("tagged burst, over one without the indexes", "tagged", "tagged, no indexes"),
        ("burst beside a paused backlog, over one without", "beside a pause", "untagged"),
    ):
        note = f"{median[kind]:.3f} s, against {median[base]:.3f} s"
        yield Figure(name, median[kind] / median[base], "x", at_most=1.05, note=note)


def _drop_indexes(on, _note):
    for name in INDEXES:
        execute(on.url, f"DROP INDEX {name}")


def _pause_another(note, count):
    other = note.app.signature("other")
    pause(other, app=note.app)
    schedule_many((OneOff(other, run_in=0) for _ in range(count)), app=note.app)


if __name__ == "__main__":
    main(sys.modules[__name__])
