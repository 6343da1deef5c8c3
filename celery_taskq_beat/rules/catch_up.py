"""Which of a schedule's owed slots fire now, and the jitter that delays each."""

import math
from contextlib import suppress
from datetime import datetime, timedelta
from hashlib import blake2b
from itertools import islice, takewhile
from typing import NamedTuple

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.model import CatchUp, Timing
from celery_taskq_beat.rules.series import MICRO, micros_of
from celery_taskq_beat.rules.slots import count_slots, last_slot, next_slot, slots_after
from celery_taskq_beat.values import MAX_COUNT

# After a long outage every row counts its dropped slots, so each may spend only a little.
_COUNTING_STEPS = 100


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
    following = next_slot(timing, slot) or _as_if_it_went_on(timing, slot)
    return slot + jitter_delay(identity, slot, following, jitter)


def _as_if_it_went_on(timing: Timing, last: datetime) -> datetime | None:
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
