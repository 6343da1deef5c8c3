"""Takes excluded local dates, holidays and times out of a series."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from datetime import date
from functools import lru_cache
from typing import NamedTuple

from celery_taskq_beat.errors import InvalidInput, quoted
from celery_taskq_beat.rules.calendars import Calendar, holidays_in, read_calendar
from celery_taskq_beat.rules.cron import Cron, fields_of, parse_cron, spans_of
from celery_taskq_beat.rules.series import DAY, MICRO, Series, date_of, day_of
from celery_taskq_beat.rules.times import Combined
from celery_taskq_beat.rules.zones import Stretch, stretch_at

_MAX_JUMPS = 10_000


class ExcludedDays:
    """The days that are excluded as a whole. `roll` moves slots off these."""

    def __init__(
        self, dates: frozenset[int], crons: Sequence[Cron], calendars: Sequence[Calendar]
    ) -> None:
        self.dates = dates
        self.crons = crons
        self.calendars = calendars

    def __bool__(self) -> bool:
        return bool(self.dates or self.crons or self.calendars)

    def __contains__(self, day: int) -> bool:
        return _is_excluded(self, day)

    def nearest_open(self, day: int, step: int) -> int:
        """The first day that is not excluded, from this one on, forwards or backwards."""
        for each in range(day, day + step * _MAX_JUMPS, step):
            if not _is_excluded(self, each):
                return each
        raise _nothing_left()


@lru_cache(maxsize=16384)
def _is_excluded(days: ExcludedDays, day: int) -> bool:
    if day in days.dates or any(any(cron.matching(range(day, day + 1))) for cron in days.crons):
        return True
    # A year that a calendar does not know has no holidays here. Beat refuses to fire its slots.
    year = date_of(day).year
    return any(day in (holidays_in(calendar, year) or ()) for calendar in days.calendars)


class Exclusion(NamedTuple):
    days: ExcludedDays
    crons: tuple[Cron, ...] = ()  # those that leave part of a day
    # An RRULE's EXDATEs, which never roll.
    removed_days: frozenset[int] = frozenset()
    walls: frozenset[int] = frozenset()

    def covers(self, wall: int) -> bool:
        return self.span_at(wall)[0]

    def span_at(self, wall: int) -> tuple[bool, int, int]:
        """Whether a wall time is excluded, and a range around it of which the same is true."""
        day, second = divmod(wall, DAY)
        is_excluded = day in self.days or day in self.removed_days
        if is_excluded or not (self.crons or self.walls):
            return is_excluded, day * DAY, (day + 1) * DAY
        today = range(day, day + 1)
        edges = _edges(
            tuple(cron.times for cron in self.crons if any(cron.matching(today))),
            tuple(moment % DAY for moment in self.walls if moment // DAY == day),
        )
        after = bisect_right(edges, second)
        return after % 2 == 0, day * DAY + edges[after - 1], day * DAY + edges[after]


@lru_cache(maxsize=256)
def _edges(patterns: tuple[Combined, ...], seconds: tuple[int, ...]) -> Sequence[int]:
    """Midnight, the start and end of each excluded span of a day, and the next midnight."""
    spans = [(second, second + 1) for second in seconds]
    for times in patterns:
        in_minute = spans_of(times.seconds)
        minutes = [hour * 3600 + minute * 60 for hour in times.hours for minute in times.minutes]
        spans += [(at + first, at + last + 1) for at in minutes for first, last in in_minute]
    edges = array("i")
    for start, end in sorted(spans):
        if edges and start <= edges[-1]:
            edges[-1] = max(edges[-1], end)
        else:
            edges.extend((start, end))
    return array("i", [0, *edges, DAY])


@lru_cache(maxsize=1024)
def parse_exclusion(items: tuple[str, ...]) -> Exclusion:
    days, crons, calendars = set(), [], []
    for item in items:
        if calendar := read_calendar(item):
            calendars.append(calendar)
            continue
        if " " in item or item.startswith("@"):
            # Five fields name whole minutes, whatever second a slot falls on.
            fields = fields_of(item)
            crons.append(parse_cron(" ".join(fields if fields[5:] else [*fields, "*"])))
            continue
        try:
            days.add(day_of(date.fromisoformat(item)))
        except ValueError:
            raise InvalidInput(
                f"exclude {quoted(item)} is not a date. Write it as '2027-12-25'."
            ) from None
    all_day = [cron for cron in crons if cron.times.before(DAY) == DAY]
    others = tuple(cron for cron in crons if cron not in all_day)
    return Exclusion(ExcludedDays(frozenset(days), all_day, calendars), others)


class Excluding(NamedTuple):
    series: Series
    exclusion: Exclusion
    zone: str
    # Each tells whether the slot at a gap's end stands for a time in the gap that is not excluded.
    fills: Sequence[Callable[[Stretch], bool]] = ()

    def first(self, low: int, high: int) -> int | None:
        for _ in range(_MAX_JUMPS):
            if (found := self.series.first(low, high)) is None:
                return None
            excluded, _, low = self._span_at(found)
            if not excluded:
                return found
        raise _nothing_left()

    def last(self, low: int, high: int) -> int | None:
        for _ in range(_MAX_JUMPS):
            if (found := self.series.last(low, high)) is None:
                return None
            excluded, high, _ = self._span_at(found)
            if not excluded:
                return found
        raise _nothing_left()

    def counts(self, low: int, high: int) -> Iterator[int]:
        while (found := self.series.first(low, high)) is not None:
            excluded, _, low = self._span_at(found)
            yield from (0,) if excluded else self.series.counts(found, min(low, high))

    def _span_at(self, instant: int) -> tuple[bool, int, int]:
        stretch = stretch_at(self.zone, instant // MICRO)
        start, offset = stretch.start * MICRO, stretch.offset
        excluded, since, until = self.exclusion.span_at(instant // MICRO + offset)
        # A gap that ends at midnight pushes an open day's slot onto the next day, where it stays.
        if stretch.gap and (stretch.start + offset) // DAY in self.exclusion.days and excluded:
            if instant == start:
                return not any(fills(stretch) for fills in self.fills), start, start + 1
            start += 1
        low, high = (since - offset) * MICRO, min(until - offset, stretch.end) * MICRO
        return excluded, max(low, start), high


def _nothing_left() -> InvalidInput:
    return InvalidInput(
        f"The schedule never fires: exclude removes {_MAX_JUMPS:,} or more slots in a row. "
        "Exclude less, or disable the schedule."
    )
