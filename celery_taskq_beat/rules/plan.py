"""Which slots a due schedule owes now."""

import math
from datetime import datetime, timedelta
from operator import attrgetter
from typing import get_args

from celery_taskq_beat import values
from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.model import CatchUp, Overlap, Timing
from celery_taskq_beat.rows import Definition, ScheduleRow
from celery_taskq_beat.rules.catch_up import Owed, due_time, owed
from celery_taskq_beat.rules.slots import calendar_gap, next_slot
from celery_taskq_beat.rules.when import seed_of

ON_TIME = timedelta(minutes=1)
# Rows share a plan unless they differ in a field that may matter. A new option does by default.
_NO_BEARING_ON_SLOTS = (
    *("actor", "name", "payload", "payload_factory", "identity_key", "tags", "description"),
    "run_at_start",
    "max_runs",  # It is applied to the plan afterwards.
)
_TIMING_COLUMNS = [name for name in Timing._fields if name != "seed"]
_timing_columns = attrgetter(*_TIMING_COLUMNS)
_rule_and_standing = attrgetter(
    *{*Definition._fields, *_TIMING_COLUMNS, "next_slot", "held"}.difference(_NO_BEARING_ON_SLOTS)
)


def timing_of(row: ScheduleRow) -> Timing:
    """Each field of `Timing` comes from the column of the same name."""
    columns = dict(zip(_TIMING_COLUMNS, _timing_columns(row), strict=True))
    if row.backfill_end:
        columns["end_at"] = min(row.backfill_end, row.end_at or row.backfill_end)
    return Timing(**columns, seed=seed_of(row.actor, row.name, row.expression))


def due_at_of(row: ScheduleRow, slot: datetime) -> datetime:
    """The slot plus its jitter."""
    if not row.jitter or row.backfill_of:
        return slot
    try:
        return due_time(timing_of(row), _jitter_key(row), slot, row.jitter)
    except InvalidInput:  # No slot follows this one. Planning it reports that, for this row alone.
        return slot


def _jitter_key(row: ScheduleRow) -> str:
    return f"{row.actor}\n{row.name}"


def _within_calendars(row: ScheduleRow, owed: Owed) -> Owed:
    """A slot in a year whose holidays are unknown may be on one, so it fails instead of firing."""
    for position, slot in enumerate(owed.slots if row.exclude else ()):
        if gap := calendar_gap(timing_of(row), slot):
            if not position:
                raise InvalidInput(gap)
            return owed._replace(slots=owed.slots[:position], following=slot)
    return owed


class Planner:
    """Plans the rows of one batch. Rows with the same rule and owed slot share one answer."""

    def __init__(self, now: datetime, starting_deadline: float | None) -> None:
        self._now = now
        self._starting_deadline = starting_deadline
        self._known: dict[object, Owed] = {}

    def owed(self, row: ScheduleRow, limit: int) -> Owed:
        """At most `limit` slots. Raises if the row's timing cannot be read."""
        if row.jitter or row.attempts or row.deferred_at or row.backfill_of:
            return _within_calendars(row, self._work_out(row, limit))
        seed = seed_of(row.actor, row.name, row.expression)
        key = (_rule_and_standing(row), seed, limit)
        known = self._known.get(key)
        if known is None:
            known = self._known[key] = _within_calendars(row, self._work_out(row, limit))
        return known

    def _work_out(self, row: ScheduleRow, limit: int) -> Owed:
        if row.catch_up not in get_args(CatchUp) or row.overlap not in get_args(Overlap):
            values.choice("catch_up", row.catch_up, get_args(CatchUp))
            values.choice("overlap", row.overlap, get_args(Overlap))
        assert row.due_at is not None
        timing, first = timing_of(row), row.next_slot or row.due_at
        last_tried = max(row.due_at, row.deferred_at or row.due_at)
        if (row.attempts or row.deferred_at) and self._now - last_tried <= ON_TIME:
            # It was on its way, so lateness of our own making does not count against it.
            return Owed((first,), next_slot(timing, first), 0, False)
        catch_up, window, deadline = self._catch_up(row)
        jitter = 0 if row.backfill_of else row.jitter
        return owed(
            timing,
            first,
            self._now,
            catch_up=catch_up,
            window=window,
            deadline=deadline,
            jitter=jitter,
            identity=_jitter_key(row) if jitter else "",
            limit=limit,
        )

    def _catch_up(self, row: ScheduleRow) -> tuple[CatchUp, float, float]:
        """The mode, its window, and the lateness past which nothing fires."""
        if row.backfill_of or (row.held and row.overlap == "buffer_all"):
            return "all", math.inf, math.inf
        if row.held:
            return "latest", math.inf, math.inf
        deadline = math.inf
        if self._starting_deadline is not None and row.kind in ("cron", "crontab"):
            deadline = max(self._starting_deadline, 1)
        if row.catch_up == "none":
            deadline = min(deadline, ON_TIME.total_seconds())
        if row.overlap == "cancel_other":  # Each slot would only cancel the one before it.
            return "latest", math.inf, deadline
        window = ON_TIME.total_seconds() if row.catch_up == "none" else row.catch_up_window
        return row.catch_up, window, deadline
