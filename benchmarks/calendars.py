"""Schedules on holiday calendars against plain ones: storing them, and firing them all at once."""

import random
import sys
from datetime import datetime
from functools import cache
from typing import NamedTuple

import holidays

from benchmarks.harness.report import Figure, main, progress
from benchmarks.harness.rows import daily_at
from benchmarks.harness.stage import medians, seconds_of, stage
from benchmarks.tenants import ZONES
from celery_taskq_beat import CronScheduleSpec, create_schedules

SIZES = {"calendar_schedules": 100_000}
CALENDARS = ["US", "US-CA", "DE", "DE-BY", "GB-ENG", "FR", "JP", "BR", "AU-NSW", "NYSE", "ECB"]


class Seconds(NamedTuple):
    storing: float
    firing: float


def measure(options):
    plain, rolled = (_run(options, with_calendars) for with_calendars in (False, True))
    for name, without, with_them in zip(Seconds._fields, plain, rolled, strict=True):
        yield Figure(f"{name} plain schedules", without, "s")
        yield Figure(f"{name} schedules on calendars", with_them, "s")
        yield Figure(f"{name}: time over plain", with_them / without, "x", at_most=1.5)


def _run(options, with_calendars):
    count = options.calendar_schedules
    progress(f"{count:,} {'schedules on calendars' if with_calendars else 'plain schedules'}")
    return medians(_store_and_fire(options, count, with_calendars) for _ in range(options.repeats))


def _store_and_fire(options, count, with_calendars):
    with stage(options) as on:
        note, stored = on.producer(), []

        def store(slot):
            chance, timings = random.Random(1), _timings(slot, with_calendars)
            specs = (
                CronScheduleSpec(note, name=f"t{n}", args=[n], **chance.choice(timings))
                for n in range(count)
            )
            stored.append(seconds_of(lambda: create_schedules(specs, True, app=note.app)))

        sent = on.stored_burst(store, count)
    # If the slot came too soon, they were stored again, which is an edit.
    return Seconds(stored[0], sent.seconds)


def _timings(slot, with_calendars):
    """Each is due at `slot`. The next day is a weekend, so the following slot has to roll."""
    timings = []
    for zone in ZONES:
        today = datetime.fromtimestamp(slot, zone)
        day = today.isoweekday()
        plain = {
            "cron_expr": daily_at(slot, zone, f"{day % 7},{(day + 1) % 7}"),
            "timezone": zone.key,
        }
        weekend = f"* * * * {(day + 1) % 7},{(day + 2) % 7}"
        for name in CALENDARS if with_calendars else ():
            code, _, part = name.partition("-")
            if today.date() not in _holidays(code, part):
                exclude = [weekend, f"holidays:{name}"]
                timings.append(plain | {"exclude": exclude, "roll": "next"})
        timings += [] if with_calendars else [plain]
    return timings


@cache
def _holidays(code, part):
    return getattr(holidays, code)(subdiv=part or None)


if __name__ == "__main__":
    main(sys.modules[__name__])
