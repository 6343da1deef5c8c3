"""Asks schedule objects that cannot be stored (solar, users' own classes) whether they are due."""

from datetime import datetime, timedelta
from typing import Any

from celery import Celery
from celery.beat import DEFAULT_MAX_INTERVAL

from celery_taskq_beat.rows import ScheduleRow
from celery_taskq_beat.rules.catch_up import Owed
from celery_taskq_beat.rules.plan import ON_TIME
from celery_taskq_beat.rules.zones import zone_named

_SOONEST = 0.1  # seconds; each question costs a write


def owed_by(schedule: Any, row: ScheduleRow, now: datetime, app: Celery) -> Owed:
    """For these rows, the next slot is the time at which to ask again."""
    zone = zone_named(row.timezone)
    last_run_at = max(time for time in (row.anchor, row.last_fired_at) if time)
    schedule.app = app
    borrows_clock = getattr(schedule, "nowfun", None) is None
    if borrows_clock:
        schedule.nowfun = lambda: now.astimezone(zone)
    try:
        is_due, seconds = schedule.is_due(last_run_at.astimezone(zone))
    finally:
        if borrows_clock:
            schedule.nowfun = None
    seconds = seconds if isinstance(seconds, int | float) else DEFAULT_MAX_INTERVAL
    following = now + timedelta(seconds=max(seconds, _SOONEST))
    slot = min(row.next_slot or now, now)
    if (
        is_due
        and row.catch_up == "none"
        and now - slot > ON_TIME
        and not (row.held or row.attempts)
    ):
        return Owed((), following, 1, False)
    return Owed((slot,) if is_due else (), following, 0, False)
