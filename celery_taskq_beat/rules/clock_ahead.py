"""Where a schedule resumes once the store's clock is found to have been ahead."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.model import Skip
from celery_taskq_beat.model.rows import ScheduleRow
from celery_taskq_beat.rules.edits import resumed
from celery_taskq_beat.rules.owed import count_from
from celery_taskq_beat.rules.position import carry_of, placed, position_of, rule_of
from celery_taskq_beat.rules.retiming import WIDEST_MOVE, with_record
from celery_taskq_beat.timing.carry import MOST_CARRIED, Carry, Span
from celery_taskq_beat.timing.slots import next_slot

# After a smaller step back, waiting for the clock to catch up costs no more than being on time.
SMALL_STEP = timedelta(minutes=1)


def back_in_time(
    row: ScheduleRow,
    now: datetime,
    *,
    fired: Sequence[datetime],
    skipped: Sequence[datetime],
    withdrawn: Sequence[Skip],
) -> ScheduleRow:
    """The row resuming from now. One that the wrong clock never touched comes back unchanged.

    `fired` and `skipped` are its slots after `now` that have fired, and that an operator skipped.
    `withdrawn` are the other skip records made while the clock was ahead, which are deleted.
    """
    was_fired = row.last_fired_at is not None and row.last_fired_at > now
    is_waiting = row.held or row.attempts or row.deferred_at or row.kind == "local"
    waits_too_long = is_waiting and max(row.due_at or now, row.deferred_at or now) > now
    was_changed = max(row.created_at, row.updated_at) > now
    if not (was_fired or was_changed or fired or withdrawn or waits_too_long):
        return row
    position = position_of(row, now)
    new = row._replace(
        created_at=min(row.created_at, now),
        updated_at=min(row.updated_at, now),
        last_fired_at=now if was_fired else row.last_fired_at,
    )
    if row.anchor and row.anchor != row.start_at and (row.created_at > now or row.kind == "local"):
        new = new._replace(anchor=min(row.anchor, now))
    if row.kind == "local":
        return resumed(new, now)
    with suppress(InvalidInput):  # Planning reports a timing that cannot be read.
        for skip in withdrawn:
            if skip.slot <= now:
                slots, partial = count_from(rule_of(row), skip.slot, now)
                new = with_record(new, skip.reason, skip.slot, min(slots, skip.slots), partial)
        new = new._replace(carry=_carried(row, now, position, fired, skipped).text)
        if position is None or position > now:
            return resumed(new, now)
        return placed(new, position)._replace(held=row.held, attempts=row.attempts)
    return new


def _carried(
    row: ScheduleRow,
    now: datetime,
    position: datetime | None,
    fired: Sequence[datetime],
    skipped: Sequence[datetime],
) -> Carry:
    carry = carry_of(row)
    # A `rule_from` in the future came from the wrong clock, unless a change of zone explains it:
    # only that puts it after the edit, and by no more than WIDEST_MOVE.
    if carry.rule_from and carry.rule_from > now:
        edited_at = max(row.updated_at, row.last_fired_at or now)
        if carry.rule_from <= edited_at or carry.rule_from > now + WIDEST_MOVE:
            carry = carry._replace(rule_from=now, last_slot=None)
    still_ahead = [span for span in carry.passed if position and span[0] > position]
    return carry._replace(
        owed=tuple(slot for slot in carry.owed if slot <= now),
        skipped=tuple(sorted({*carry.skipped, *skipped})[-MOST_CARRIED:]),
        passed=tuple(sorted({*still_ahead, *_unbroken_runs(row, fired)})[:MOST_CARRIED]),
    )


def _unbroken_runs(row: ScheduleRow, slots: Sequence[datetime]) -> list[Span]:
    rule = rule_of(row)
    runs: list[Span] = []
    for slot in sorted(set(slots)):
        continues = runs and next_slot(rule, runs[-1][1]) == slot
        runs.append((runs.pop()[0] if continues else slot, slot))
    return runs
