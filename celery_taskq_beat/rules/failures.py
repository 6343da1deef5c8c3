"""What becomes of a slot whose arguments could not be made."""

from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.rows import LAZY_ARGUMENTS, ScheduleRow
from celery_taskq_beat.rules.calendars import calendars_in
from celery_taskq_beat.rules.plan import timing_of
from celery_taskq_beat.rules.slots import next_slot


class Patience(NamedTuple):
    retry_delay: timedelta
    auto_disable_threshold: int


class Setback(NamedTuple):
    strikes: int
    disables: bool
    retry_at: datetime | None  # `None` gives the slot up
    resume_at: datetime  # no later slot is tried before this


def setback(
    row: ScheduleRow, attempts: int, following: datetime | None, now: datetime, rules: Patience
) -> Setback:
    """After the failure of a slot that had failed `attempts` times before.

    A backlog is treated as if it came due now, slot by slot: one hiccup must not fail them all.
    """
    strikes = row.consecutive_failures + (attempts == 0)
    first_delay = rules.retry_delay.total_seconds()
    delay = first_delay * 2 ** min(attempts, 40)
    time_left = row.catch_up_window - (delay - first_delay)
    overtaken_at = None if row.backfill_of else _next_to_come(row, following, now)
    if overtaken_at:
        time_left = min(time_left, (overtaken_at - now).total_seconds() - 1)
    disables = _disables(row, strikes, rules)
    is_worth_it = not disables and time_left >= min(first_delay / 2, row.catch_up_window)
    retry_at = now + timedelta(seconds=min(delay, time_left)) if is_worth_it else None
    return Setback(strikes, disables, retry_at, min(overtaken_at or now, now + rules.retry_delay))


def _next_to_come(row: ScheduleRow, following: datetime | None, now: datetime) -> datetime | None:
    if following is None or following > now:
        return following
    with suppress(InvalidInput):
        return next_slot(timing_of(row), now)
    return None


def unreadable_timing(row: ScheduleRow, now: datetime, rules: Patience) -> Setback:
    """No next slot can be found, so every try is a strike."""
    strikes = row.consecutive_failures + 1
    retry_at = now + rules.retry_delay * 2 ** min(row.attempts, 4)
    # Installing or upgrading `holidays` mends all such rows at once, if they are still enabled.
    disables = _disables(row, strikes, rules) and not calendars_in(row.exclude)
    return Setback(strikes, disables, None if disables else retry_at, now)


def _disables(row: ScheduleRow, strikes: int, rules: Patience) -> bool:
    # Stock beat keeps trying lazy arguments and schedule classes, and so does its replacement.
    is_exempt = row.backfill_of or row.kind == "local" or row.payload_factory == LAZY_ARGUMENTS
    return not is_exempt and strikes >= rules.auto_disable_threshold
