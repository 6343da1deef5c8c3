"""What becomes of a slot whose arguments could not be made."""

from datetime import datetime, timedelta
from typing import NamedTuple

from celery_taskq_beat.rows import LAZY_ARGUMENTS, ScheduleRow


class Patience(NamedTuple):
    retry_delay: timedelta
    auto_disable_threshold: int


class Setback(NamedTuple):
    strikes: int
    disables: bool
    retry_at: datetime | None  # `None` gives the slot up


def setback(
    row: ScheduleRow, attempts: int, following: datetime | None, now: datetime, rules: Patience
) -> Setback:
    """After the failure of a slot that had failed `attempts` times before."""
    strikes = row.consecutive_failures + (attempts == 0)
    delay = rules.retry_delay.total_seconds() * 2 ** min(attempts, 40)
    # The window counts from the first try, so that a slot that fires late is retried too.
    waited = 2 * delay - rules.retry_delay.total_seconds()
    disables = _disables(row, strikes, rules)
    if disables or waited > row.catch_up_window:
        return Setback(strikes, disables, None)
    retry_at = now + timedelta(seconds=delay)
    is_overtaken = following is not None and retry_at >= following and not row.backfill_of
    return Setback(strikes, False, None if is_overtaken else retry_at)


def unreadable_timing(row: ScheduleRow, now: datetime, rules: Patience) -> Setback:
    """No next slot can be found, so every try is a strike."""
    strikes = row.consecutive_failures + 1
    retry_at = now + rules.retry_delay * 2 ** min(row.attempts, 4)
    return Setback(strikes, _disables(row, strikes, rules), retry_at)


def _disables(row: ScheduleRow, strikes: int, rules: Patience) -> bool:
    # Stock beat keeps trying lazy arguments and schedule classes, and so does its replacement.
    is_exempt = row.backfill_of or row.kind == "local" or row.payload_factory == LAZY_ARGUMENTS
    return not is_exempt and strikes >= rules.auto_disable_threshold
