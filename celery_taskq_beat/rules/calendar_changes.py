"""What becomes of a stored slot that was worked out with another version of its calendar."""

from datetime import datetime

from celery_taskq_beat.rows import ScheduleRow
from celery_taskq_beat.rules.calendars import calendars_in
from celery_taskq_beat.rules.exclusions import parse_exclusion
from celery_taskq_beat.rules.plan import timing_of
from celery_taskq_beat.rules.position import INSTANT, at_wall_time, placed, slot_from, zone_of
from celery_taskq_beat.rules.series import day_of
from celery_taskq_beat.rules.slots import last_slot, next_slot
from celery_taskq_beat.rules.zones import zone_named


def on_todays_calendar(row: ScheduleRow, now: datetime) -> ScheduleRow:
    """The row with its slot where this process's `holidays` package puts it."""
    stored = row.next_slot
    if stored is None or row.backfill_of or not calendars_in(row.exclude):
        return row
    timing, dealt_with = timing_of(row), row.last_fired_at or row.created_at
    slot = slot_from(timing, stored)
    if row.roll == "none" and stored > now:
        # A holiday may have been withdrawn. With `roll`, its slot may have fired on another day.
        slot = next_slot(timing, max(now, dealt_with))
    elif row.roll != "none" and slot != stored and (earlier := _moved_back(row, stored)):
        slot = next_slot(timing, max(earlier - INSTANT, dealt_with))
    return row if slot == stored else placed(row, slot)


def _moved_back(row: ScheduleRow, stored: datetime) -> datetime | None:
    """Where a slot that the timing no longer has is now, if that is earlier.

    Either it rolls back off a new holiday, or it had rolled forward off one that was withdrawn.
    """
    zone = zone_of(row.kind, row.expression, row.timezone)
    shown = stored.astimezone(zone_named(zone))
    is_excluded = day_of(shown) in parse_exclusion(row.exclude).days
    before = last_slot(timing_of(row), stored)
    if before is None or is_excluded != (row.roll == "previous"):
        return None
    day = before.astimezone(zone_named(zone)).date()
    return min(before, at_wall_time(datetime.combine(day, shown.time()), zone))
