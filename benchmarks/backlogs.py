"""A real beat under a month's backlog, payloads near the limit, and a long history to prune."""

import json
import secrets
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from threading import Event

import redis

from benchmarks import pages
from benchmarks.harness.report import Figure, main, progress
from benchmarks.harness.stage import peak_megabytes, stage
from celery_taskq_beat import OneOff, create_schedule, create_schedules, schedule_many
from celery_taskq_beat.store.tables import schedules
from tests.support.databases import execute

SIZES = {"slots": 30 * 86400 // 5, "payloads": 200, "old_fires": 1_000_000}
STEP = timedelta(seconds=5)
PAYLOAD_BYTES = 1_040_000
PATIENCE = 120  # seconds, after which the rate so far counts
ON_TIME = 500  # milliseconds


def measure(options):
    yield from _backlog(options, "backlog, default window", timedelta(hours=1))
    yield from _backlog(options, "backlog, every slot", 2 * options.slots * STEP)
    yield from _payloads(options)
    yield from _pruning(options)


def _backlog(options, name, window):
    progress(name)
    with stage(options) as on:
        note = on.producer()
        first = datetime.now(UTC).replace(microsecond=0) - options.slots * STEP
        handle = create_schedule(note, STEP, name="behind", start_at=first, catch_up_window=window)
        execute(on.url, schedules.update().values(next_slot=first, due_at=first))

        def is_done():
            on.broker.purge()  # as workers would, so that Redis stays small
            handle.refresh()
            return handle.next_slot > datetime.now(UTC) - STEP

        yield from _beside_a_ticker(on, note, name, is_done, lambda: handle.run_count)


def _pruning(options):
    progress(f"storing {options.old_fires:,} old fires")
    with stage(options) as on:
        on.write(taskq_history_retention="5 minutes")
        note, each = on.producer(), min(1000, options.old_fires)
        owners = options.old_fires // each
        create_schedules(pages.tenant_specs(note.app, owners), app=note.app)
        execute(on.url, pages.DISABLE, {"every": 1})
        execute(on.url, pages.FIRES, {"each": each})
        execute(on.url, "VACUUM ANALYZE")
        old = "FROM taskq_fires WHERE id < :newest"
        newest = {"newest": f"{each:08x}"}  # The latest fire of a schedule is kept.

        def is_done():
            return execute(on.url, f"SELECT max(id) {old}", newest) == [(None,)]

        def pruned():
            return owners * (each - 1) - execute(on.url, f"SELECT count(*) {old}", newest)[0][0]

        yield from _beside_a_ticker(on, note, "pruning", is_done, pruned)


def _beside_a_ticker(on, note, name, is_done, count):
    """Lets a beat work off a load, while another schedule is due every second."""
    beat, _ = on.start_beat()
    started = time.monotonic()
    with _ticker(on, note) as lateness:
        while not (has_ended := is_done()) and time.monotonic() - started < PATIENCE:
            time.sleep(0.25)
        seconds = time.monotonic() - started
        done = count()
    ending = "all" if has_ended else "stopped at"
    yield Figure(name, done / seconds, "/s", note=f"{ending} {done:,} fires in {seconds:.1f} s")
    yield Figure("  beat's peak memory", peak_megabytes(beat), "MB")
    slots = f"of {len(lateness)} slots"
    yield Figure("  worst lateness beside it", max(lateness), "ms", at_most=ON_TIME, note=slots)


@contextmanager
def _ticker(on, note):
    """Gives a list, which at the end has the milliseconds from each slot to a waiting consumer."""
    queue, stopping, arrivals, lateness = on.broker.queue("ticker"), Event(), {}, []
    handle = create_schedule(note, "1s", name="ticker", options={"queue": queue})

    def consume():
        with redis.Redis.from_url(on.broker.url, socket_timeout=None) as client:
            while not stopping.is_set():
                _, message = client.brpop(queue, timeout=2 * PATIENCE)
                arrivals[json.loads(message)["headers"]["id"]] = time.time()

    with ThreadPoolExecutor(1) as pool:
        consuming = pool.submit(consume)
        try:
            yield lateness
        finally:
            stopping.set()
        consuming.result()
    slots = {fire.task_id: fire.slot.timestamp() for fire in handle.history(limit=1000)}
    lateness += [(arrival - slots[task_id]) * 1000 for task_id, arrival in arrivals.items()]


def _payloads(options):
    counts = (max(1, options.payloads // 10), options.payloads)
    few, many = (_large_burst(options, count) for count in counts)
    for count, sent in zip(counts, (few, many), strict=True):
        yield Figure(f"{count:,} payloads of 1 MB, due at once", sent.seconds, "s")
        yield Figure("  beat's peak memory", sent.megabytes, "MB")
    yield Figure("payloads: growth in time", many.seconds / few.seconds, "x", at_most=15)
    yield Figure("payloads: growth in memory", many.megabytes / few.megabytes, "x", at_most=2)


def _large_burst(options, count):
    progress(f"{count:,} payloads near the limit")
    with stage(options) as on:
        note, text = on.producer(), secrets.token_hex(PAYLOAD_BYTES // 2)

        def store(slot):
            at = datetime.fromtimestamp(slot, UTC)
            calls = (OneOff(note, [n, text], run_at=at, run_key=f"k{n}") for n in range(count))
            schedule_many(calls, app=note.app)

        return on.stored_burst(store, count)


if __name__ == "__main__":
    main(sys.modules[__name__])
