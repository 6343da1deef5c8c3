"""How many fires each of the coming hours holds. For a large store, a lower bound."""

from bisect import bisect_right
from collections import Counter
from datetime import datetime, timedelta
from typing import NamedTuple

from celery import Celery

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.model import Timing
from celery_taskq_beat.model.rows import ScheduleRow
from celery_taskq_beat.model.values import MAX_COUNT
from celery_taskq_beat.rules.owed import timing_of
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.reports import listing, overview
from celery_taskq_beat.timing.parsing import app_timezone
from celery_taskq_beat.timing.slots import count_slots, next_slot
from celery_taskq_beat.timing.zones import zone_named

HOURS = 24
# Every slot of the soonest schedules counts, since the most frequent are among them. Of the other
# schedules, only the next slot does.
SOONEST = 250
MOST_IN_AN_HOUR = 1000  # of those next slots, and of one-offs


class Hour(NamedTuple):
    start: datetime
    slots: int
    one_offs: int


class Forecast(NamedTuple):
    hours: list[Hour]  # The first is what is left of the present hour.
    is_partial: bool  # Counting stopped at a limit, so there may be more.


def forecast(app: Celery) -> Forecast:
    """Ignores jitter. A schedule that only its beat can evaluate adds just its next slot."""
    with Runtime.of(app).reading() as link:
        now = link.now()
        local = now.astimezone(zone_named(app_timezone(app)))
        past = timedelta(minutes=local.minute, seconds=local.second, microseconds=local.microsecond)
        starts = [now - past + timedelta(hours=hour) for hour in range(HOURS + 1)]
        edges = [now, *starts[1:]]
        ids = overview.schedules_due_before(link, edges[-1], SOONEST + 1)
        soonest = listing.among(link, ids[:SOONEST])
        has_more = len(ids) > SOONEST
        others = _next_slots_of_others(link, soonest, edges) if has_more else [0] * HOURS
        one_offs = overview.one_offs_between(link, edges, MOST_IN_AN_HOUR + 1)
    slots = _all_slots(soonest, edges)
    hours = [
        Hour(start=starts[n], slots=slots[n] + others[n], one_offs=min(count, MOST_IN_AN_HOUR))
        for n, count in enumerate(one_offs)
    ]
    return Forecast(hours=hours, is_partial=has_more or max(one_offs) > MOST_IN_AN_HOUR)


def _next_slots_of_others(
    link: Link, soonest: list[ScheduleRow], edges: list[datetime]
) -> list[int]:
    """For each hour, how many schedules besides `soonest` are next due in it."""
    counted = Counter(bisect_right(edges, row.due_at) - 1 for row in soonest if row.due_at)
    due = overview.schedules_between(link, edges, MOST_IN_AN_HOUR)
    return [max(count - counted[hour], 0) for hour, count in enumerate(due)]


def _all_slots(rows: list[ScheduleRow], edges: list[datetime]) -> Counter[int]:
    totals: Counter[int] = Counter()
    known: dict[object, Counter[int]] = {}
    for row in rows:
        if row.next_slot is None:
            continue
        left = MAX_COUNT if row.max_runs is None else row.max_runs - row.run_count
        key = (timing_of(row), max(row.next_slot, edges[0]), left)
        if key not in known:
            try:
                known[key] = _per_hour(*key, edges)
            except InvalidInput:  # An unreadable timing fires nothing.
                known[key] = Counter()
        totals.update(known[key])
    return totals


def _per_hour(timing: Timing, first: datetime, left: int, edges: list[datetime]) -> Counter[int]:
    if timing.kind == "local":
        return Counter([bisect_right(edges, first) - 1] if first < edges[-1] else [])
    counts: Counter[int] = Counter()
    after = first - timedelta.resolution
    while left > 0 and (slot := next_slot(timing, after)) and slot < edges[-1]:
        hour = bisect_right(edges, slot) - 1
        until = edges[hour + 1] - timedelta.resolution
        counts[hour] = count_slots(timing, after, until, left)[0]
        after, left = until, left - counts[hour]
    return counts
