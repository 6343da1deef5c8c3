"""`sync_schedules` on many tenants, beside `create_schedules` on the same specs."""

import sys

from benchmarks.harness.report import Figure, main, progress
from benchmarks.harness.stage import seconds_of, stage
from celery_taskq_beat import CronScheduleSpec, create_schedules, sync_schedules

SIZES = {"tenants": 100_000}


def measure(options):
    progress(f"{options.tenants:,} tenants")
    with stage(options) as on:
        note = on.producer()
        plain = seconds_of(lambda: create_schedules(_specs(note, options.tenants)))
    yield Figure("create_schedules", plain, "s")
    with stage(options) as on:
        note = on.producer()

        def seconds(moved=0):
            specs = _specs(note, options.tenants, moved)
            return seconds_of(lambda: sync_schedules(specs, tag="tenants"))

        times = {"all new": seconds(), "unchanged": seconds()}
        times["1% edited"] = seconds(moved=options.tenants // 100)
    for name, taken in times.items():
        yield Figure(f"sync_schedules, {name}", taken, "s")
        limit = 1.5 if name == "all new" else 1
        yield Figure(f"{name}: time over create_schedules'", taken / plain, "x", at_most=limit)


def _specs(note, tenants, moved=0):
    for n in range(tenants):
        when = f"{n % 60} {(n // 60 + (n < moved)) % 24} * * *"
        yield CronScheduleSpec(note, when, name=f"t{n}", static_payload={"tenant": n})


if __name__ == "__main__":
    main(sys.modules[__name__])
