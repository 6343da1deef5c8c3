"""What creating, editing, enabling and disabling do to a schedule's row.

None of them fires anything: the next slot always lies after `now`, unless it was already owed.
"""

from datetime import datetime, timedelta
from typing import Any

from celery_taskq_beat.model import DisabledBy
from celery_taskq_beat.rows import Definition, ScheduleRow
from celery_taskq_beat.rules.plan import due_at_of, timing_of
from celery_taskq_beat.rules.slots import next_slot

_ANCHORED = ("interval", "relative", "rrule", "local")
_NO_STRIKES: dict[str, Any] = {"consecutive_failures": 0, "last_fire_error": None}


def created(
    definition: Definition, now: datetime, last_run_at: datetime | None = None, **standing: Any
) -> ScheduleRow:
    """With `last_run_at`, it carries on from where another scheduler stopped."""
    if definition.kind in _ANCHORED:
        standing.setdefault("anchor", last_run_at or definition.start_at or now)
    return resumed(ScheduleRow.new(definition, now, **standing), after=last_run_at or now)


def edited(row: ScheduleRow, definition: Definition, now: datetime, **standing: Any) -> ScheduleRow:
    new = row._replace(**definition._asdict(), updated_at=now, **standing)
    if (new.kind, new.expression, new.start_at) != (row.kind, row.expression, row.start_at):
        new = new._replace(anchor=(new.start_at or now) if new.kind in _ANCHORED else None)
    if not (row.due_at and row.next_slot and _may_fire(new)) or _rule(new) != _rule(row):
        return _restarted(new, now)
    if timing_of(new) != timing_of(row) and new.kind != "local":
        # Only the bounds moved: what was owed stays owed, and what was skipped stays skipped.
        before_owed = row.next_slot - timedelta.resolution
        has_skipped = (next_slot(timing_of(row), now) or row.next_slot) < row.next_slot
        new = resumed(new, after=before_owed if has_skipped else min(now, before_owed))
        if new.next_slot != row.next_slot:
            return new
    # An edit may be the mend for a failing slot, so it does not sit out its retry delay.
    due_at = min(row.due_at, now) if row.attempts else due_at_of(new, row.next_slot)
    return new._replace(
        due_at=due_at, held=row.held and new.overlap != "allow", attempts=row.attempts
    )


def taken_over(row: ScheduleRow, definition: Definition, now: datetime) -> ScheduleRow:
    """An operator's edit. It brings a retired row back, as the operator's own."""
    return edited(row, definition, now, owner="operator", declaration=None, retired=False)


def enabled(row: ScheduleRow, now: datetime) -> ScheduleRow:
    new = row._replace(disabled_by=None, disabled_note=None, updated_at=now, **_NO_STRIKES)
    return new if row.due_at else _restarted(new, now)


def disabled(row: ScheduleRow, by: DisabledBy, note: str | None, now: datetime) -> ScheduleRow:
    return _restarted(row._replace(disabled_by=by, disabled_note=note, updated_at=now), now)


def retired(row: ScheduleRow, now: datetime) -> ScheduleRow:
    return _restarted(row._replace(retired=True, updated_at=now), now)


def resumed(row: ScheduleRow, after: datetime) -> ScheduleRow:
    """The row owing its first slot after `after`, or nothing if it may not fire."""
    slot = None
    if _may_fire(row):
        slot = after if row.kind == "local" else next_slot(timing_of(row), after)
    due_at = slot and due_at_of(row, slot)
    return row._replace(next_slot=slot, due_at=due_at, held=False, attempts=0, deferred_at=None)


def _restarted(row: ScheduleRow, now: datetime) -> ScheduleRow:
    if row.kind == "local":
        row = row._replace(anchor=now)  # Its schedule object is told that it last ran now.
    # A clock that was set back must not bring a fired slot round again.
    return resumed(row, after=max(now, row.last_fired_at or now))


def _may_fire(row: ScheduleRow) -> bool:
    is_spent = row.max_runs is not None and row.run_count >= row.max_runs
    return not (row.retired or row.disabled_by or is_spent)


def _rule(row: ScheduleRow) -> tuple[object, ...]:
    zone = () if row.kind == "interval" else (row.timezone, row.dst_strategy)
    return (row.kind, row.expression, *zone)
