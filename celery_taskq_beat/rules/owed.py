"""Which slots a due schedule owes now, by its catch-up policy, and the jitter of each.

`owed` is the rule, in terms of a `Timing`. `Planner` applies it to stored rows.
"""

import math
from contextlib import suppress
from datetime import datetime, timedelta
from hashlib import blake2b
from itertools import islice, takewhile
from operator import attrgetter
from typing import NamedTuple, get_args

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.model import CatchUp, Overlap, Timing, values
from celery_taskq_beat.model.rows import Definition, ScheduleRow
from celery_taskq_beat.model.values import MAX_COUNT
from celery_taskq_beat.timing.parsing import seed_of
from celery_taskq_beat.timing.series import MICRO, micros_of
from celery_taskq_beat.timing.slots import (
    calendar_gap,
    count_slots,
    last_slot,
    next_slot,
    slots_after,
)

# After a long outage every row counts its dropped slots, so each may spend only a little.
_COUNTING_STEPS = 100
ON_TIME = timedelta(minutes=1)  # a slot that is no later than this has not been missed
# The planner's cache key is every field but these, so a new option cannot be forgotten in it.
_NO_BEARING_ON_SLOTS = (
    *("actor", "name", "payload", "payload_factory", "identity_key", "tags", "description"),
    *("run_at_start", "expect_success_within"),
    "max_runs",  # It is applied to the plan afterwards.
)
_TIMING_COLUMNS = [name for name in Timing._fields if name != "seed"]
_timing_columns = attrgetter(*_TIMING_COLUMNS)
_cache_key = attrgetter(
    *{*Definition._fields, *_TIMING_COLUMNS, "next_slot", "held"}.difference(_NO_BEARING_ON_SLOTS)
)


class Owed(NamedTuple):
    slots: tuple[datetime, ...]  # to fire now, oldest first
    following: datetime | None  # the next slot still owed; past if the limit cut the slots short
    skipped: int  # dropped slots, from the first owed one on
    partial: bool  # at least that many were dropped


def jitter_delay(
    identity: str, slot: datetime, following: datetime | None, jitter: float
) -> timedelta:
    span, micros = round(jitter * MICRO), micros_of(slot)
    if following is not None:
        span = min(span, micros_of(following) - micros)
    digest = blake2b(f"{micros} {identity}".encode(), digest_size=8).digest()
    return timedelta.resolution * (int.from_bytes(digest) * max(span, 0) >> 64)


def due_time(timing: Timing, identity: str, slot: datetime, jitter: float) -> datetime:
    if not jitter:
        return slot
    following = next_slot(timing, slot) or _slot_past_end(timing, slot)
    return slot + jitter_delay(identity, slot, following, jitter)


def _slot_past_end(timing: Timing, last: datetime) -> datetime | None:
    """Where the slot after the last would be, so that jitter delays the last like the others."""
    with suppress(InvalidInput):
        if following := next_slot(timing._replace(end_at=None), last):
            return following
    before = last_slot(timing, last - timedelta.resolution)
    return before and last + (last - before)


def owed(
    timing: Timing,
    first: datetime,
    now: datetime,
    *,
    catch_up: CatchUp,
    window: float,
    jitter: float,
    identity: str,
    limit: int,
    deadline: float = math.inf,
) -> Owed:
    """What to do about the slots from `first` on. `window` and `deadline` are in seconds."""

    def lateness(slot: datetime) -> float:
        return (now - due_time(timing, identity, slot, jitter)).total_seconds()

    def slot_until(moment: datetime) -> datetime:
        return max(last_slot(timing, moment) or first, first)

    if (first_lateness := lateness(first)) < 0:
        return Owed((), first, 0, False)
    tolerance = min(window, deadline)
    last_chance = tolerance if catch_up == "none" else deadline
    following = next_slot(timing, first)
    if following is None or following > now or lateness(following) < 0:
        if first_lateness > last_chance:
            return Owed((), following, 1, False)
        return Owed((first,), following, 0, False) if limit else Owed((), first, 0, False)

    # Jitter stops short of the next slot, so slots come due in their own order.
    latest = slot_until(now)
    if lateness(latest) < 0:
        latest = slot_until(latest - timedelta.resolution)
    if (latest_lateness := lateness(latest)) > last_chance:
        return Owed((), next_slot(timing, latest), *count_from(timing, first, latest))
    if catch_up == "latest" or latest_lateness > tolerance:
        oldest = latest
    elif first_lateness <= tolerance:
        oldest = first
    else:
        oldest = slot_until(now - timedelta(seconds=tolerance))
        if lateness(oldest) > tolerance:
            oldest = next_slot(timing, oldest) or latest

    later = takewhile(latest.__ge__, slots_after(timing, oldest)) if oldest < latest else ()
    slots = (oldest, *islice(later, limit - 1)) if limit else ()
    following = next_slot(timing, slots[-1]) if slots else oldest
    return Owed(slots, following, *count_from(timing, first, oldest - timedelta.resolution))


def count_from(timing: Timing, first: datetime, until: datetime) -> tuple[int, bool]:
    """The slots from `first` up to `until`, and whether there are more than were counted."""
    if until < first:
        return 0, False
    count, partial = count_slots(timing, first, until, MAX_COUNT - 1, _COUNTING_STEPS)
    return count + 1, partial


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
    """Stops at a slot in a year whose holidays are unknown, and raises if that is the first."""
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
        key = (_cache_key(row), seed, limit)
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
            # Beat itself delayed this slot, by a retry or a deferral, so it has not been missed.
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
