"""How many fires each of the coming hours holds. A large store is sampled."""

from bisect import bisect_right
from collections import Counter
from datetime import datetime, timedelta
from random import Random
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
# The soonest schedules all count, since the most frequent are among them. The rest are sampled.
SOONEST = 50
SAMPLE = 200
MOST_LISTED = 2000
ONE_OFFS_COUNTED = 250  # in each hour
ONE_OFF_SAMPLE = 1000
_SAMPLING_ROUNDS = 10
_FEWEST_HITS = 30


class Hour(NamedTuple):
    start: datetime
    slots: int
    one_offs: int


class Forecast(NamedTuple):
    hours: list[Hour]  # The first is what is left of the present hour.
    sampled_schedules: int | None  # `None` if every schedule was counted
    are_one_offs_estimated: bool
    one_offs_in_all: int | None  # due at any time; `None` if the sample is too thin to tell


def forecast(app: Celery) -> Forecast:
    """By slot, so without jitter. Of a schedule that only its beat can evaluate, the next slot."""
    with Runtime.of(app).reading() as link:
        now = link.now()
        local = now.astimezone(zone_named(app_timezone(app)))
        past = timedelta(minutes=local.minute, seconds=local.second, microseconds=local.microsecond)
        starts = [now - past + timedelta(hours=hour) for hour in range(HOURS + 1)]
        edges = [now, *starts[1:]]
        weighted, is_sample = _schedules_before(link, edges[-1])
        one_offs, are_estimated, in_all = _one_offs(link, edges)
    slots = _slots(weighted, edges)
    return Forecast(
        [Hour(starts[hour], round(slots[hour]), one_offs[hour]) for hour in range(HOURS)],
        len(weighted) if is_sample else None,
        are_estimated,
        in_all,
    )


def _schedules_before(link: Link, end: datetime) -> tuple[list[tuple[ScheduleRow, float]], bool]:
    """Rows, each with the number of schedules that it stands for, and whether they are a sample."""
    ids = overview.schedules_due_before(link, end, MOST_LISTED + 1)
    soonest, rest = ids[:SOONEST], ids[SOONEST:]
    sample, weight = _probed(link, end, set(soonest)) if len(ids) > MOST_LISTED else ([], 1.0)
    if rest and not sample:
        chosen = _shuffled(range(len(rest)), SAMPLE)
        sample, weight = listing.among(link, [rest[n] for n in chosen]), len(rest) / len(chosen)
    weighted = [(row, 1.0) for row in listing.among(link, soonest)]
    return weighted + [(row, weight) for row in sample], len(rest) > SAMPLE


def _probed(link: Link, end: datetime, counted: set[int]) -> tuple[list[ScheduleRow], float]:
    """Tries random ids, in rounds, since many may be unused or not due."""
    ids = overview.schedule_ids(link)
    untried = _shuffled(ids, SAMPLE * _SAMPLING_ROUNDS)
    sample: list[ScheduleRow] = []
    tried = 0
    while len(sample) < SAMPLE / 2 and (batch := untried[tried : tried + SAMPLE]):
        rows = listing.among(link, batch)
        sample += [row for row in rows if row.due_at and row.due_at < end and row.id not in counted]
        tried += len(batch)
    return sample, len(ids) / max(tried, 1)


def _shuffled(numbers: range, most: int) -> list[int]:
    """Seeded, so that the chart holds still from one look to the next."""
    return Random(0).sample(numbers, min(most, len(numbers)))


def _slots(weighted: list[tuple[ScheduleRow, float]], edges: list[datetime]) -> list[float]:
    totals = [0.0] * HOURS
    known: dict[object, Counter[int]] = {}
    for row, weight in weighted:
        if row.next_slot is None:
            continue
        left = MAX_COUNT if row.max_runs is None else row.max_runs - row.run_count
        key = (timing_of(row), max(row.next_slot, edges[0]), left)
        if key not in known:
            try:
                known[key] = _per_hour(*key, edges)
            except InvalidInput:  # An unreadable timing fires nothing.
                known[key] = Counter()
        for hour, count in known[key].items():
            totals[hour] += count * weight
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


def _one_offs(link: Link, edges: list[datetime]) -> tuple[list[int], bool, int | None]:
    """Each hour's count, whether any is an estimate, and an estimate of all that are pending."""
    counts = overview.one_offs_between(link, edges, ONE_OFFS_COUNTED + 1)
    ids = overview.one_off_ids(link)
    tried = _shuffled(ids, ONE_OFF_SAMPLE)
    found = Counter(bisect_right(edges, at) - 1 for at in overview.one_off_times(link, tried))
    weight = len(ids) / max(len(tried), 1)
    hourly = [
        count if count <= ONE_OFFS_COUNTED else max(count, round(found[hour] * weight))
        for hour, count in enumerate(counts)
    ]
    in_all = round(found.total() * weight) if found.total() >= _FEWEST_HITS else None
    return hourly, max(counts) > ONE_OFFS_COUNTED and weight > 1, in_all
