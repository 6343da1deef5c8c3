"""A burst with overlap="skip" beside one without, over a long history."""

import statistics
import sys

from benchmarks.harness.report import Figure, main, progress
from benchmarks.harness.rows import clone_rows, schedules_due
from benchmarks.harness.stage import stage
from celery_taskq_beat.store import tables
from tests.support.databases import execute

SIZES = {"due": 10_000, "history": 1_000_000}


def measure(options):
    progress(f"overlap, with {options.history:,} fires in history")
    with stage(options) as on:
        note, slots = on.producer(), []

        def burst(overlap):
            store = schedules_due(note, options.due, lambda n: {"args": [n], "overlap": overlap})

            def finish_and_store(slot):
                _finish_fires(on.url)
                slots.append(slot)
                store(slot)

            return on.stored_burst(finish_and_store, options.due).seconds

        def requests(overlap):
            with on.watching_the_store() as traffic:
                burst(overlap)
            return sum(instant >= slots[-1] and not is_answer for instant, is_answer in traffic)

        burst("allow")
        _make_history(on.url, options.history // options.due - 1)
        turns = [(burst("allow"), burst("skip")) for _ in range(options.repeats)]
        counts = {overlap: requests(overlap) * 1000 / options.due for overlap in ("allow", "skip")}
    allow, skip = map(statistics.median, zip(*turns, strict=True))
    yield Figure('burst, overlap="allow"', allow, "s")
    yield Figure('burst, overlap="skip"', skip, "s")
    yield Figure("skip over allow", skip / allow, "x", at_most=1.25)
    for overlap, count in counts.items():
        yield Figure(f"database requests for 1,000 fires, {overlap}", count, "", at_most=100)


def _finish_fires(url):
    """As workers would, or the next slot would be suppressed."""
    fires = tables.fires
    finished = {"state": "succeeded", "started_at": fires.c.seen_at, "finished_at": fires.c.seen_at}
    execute(url, fires.update().where(fires.c.state == "sent").values(finished))


def _make_history(url, copies):
    """Earlier fires of the same schedules, a minute apart, with ids that sort before theirs."""
    _finish_fires(url)
    instants = ("slot", "due_at", "created_at", "sent_at", "seen_at", "started_at", "finished_at")
    clone_rows(
        url,
        tables.fires,
        copies,
        id="lpad(to_hex(n), 8, '0') || substr(id, 9)",
        **{name: f"{name} - ({copies} + 1 - n) * interval '1 minute'" for name in instants},
    )


if __name__ == "__main__":
    main(sys.modules[__name__])
