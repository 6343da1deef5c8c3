"""A schedule's tally of how its fires have ended, and when its next success is due."""

from datetime import datetime, timedelta
from typing import NamedTuple

from celery_taskq_beat.model import UNSUCCESSFUL, FireState, Source
from celery_taskq_beat.model.rows import ScheduleRow

# From this many in a row, failures are a problem and suppressions a warning.
KEEPS_HAPPENING = 3


class FinishedFire(NamedTuple):
    """The fields are columns of the fires table."""

    seen_at: datetime  # when its end was recorded
    id: str
    state: FireState
    actor: str
    name: str | None
    schedule_id: int | None
    run_key: str | None
    source: Source
    slot: datetime
    task_id: str
    sent_at: datetime | None
    started_at: datetime | None
    finished_at: datetime | None
    error: str | None


class Tally(NamedTuple):
    """The fields are columns of the tallies table."""

    schedule_id: int
    last_succeeded_at: datetime | None = None
    failed_in_a_row: int = 0  # failed or lost, since the last success
    suppressed_in_a_row: int = 0
    last_mishap: str | None = None  # the state of the latest fire, unless that succeeded
    overdue_since: datetime | None = None  # when the success that is still missing was due


def after(tally: Tally, fire: FinishedFire) -> Tally:
    """A revoked fire changes nothing, since somebody wanted it not to run."""
    ended_at, succeeded_at = fire.finished_at or fire.seen_at, tally.last_succeeded_at
    if fire.state == "revoked" or (succeeded_at and ended_at < succeeded_at):
        return tally
    if fire.state == "succeeded":
        return Tally(tally.schedule_id, ended_at)
    return tally._replace(
        failed_in_a_row=tally.failed_in_a_row + (fire.state in UNSUCCESSFUL),
        suppressed_in_a_row=tally.suppressed_in_a_row + 1 if fire.state == "suppressed" else 0,
        last_mishap=fire.state.value,
    )


def success_due_at(row: ScheduleRow) -> datetime | None:
    """`None` unless a success is expected. None is, of a schedule that was stopped on purpose."""
    if row.expect_success_within is None or row.retired:
        return None
    if row.disabled_by in ("operator", "code") or row.state == "finished":
        return None
    since = max(filter(None, (row.last_succeeded_at or row.created_at, row.start_at)))
    return later_by(since, row.expect_success_within)


def later_by(moment: datetime, seconds: float) -> datetime:
    latest = datetime(9999, 1, 1, tzinfo=moment.tzinfo)
    return moment + min(timedelta(seconds=seconds), latest - moment)
