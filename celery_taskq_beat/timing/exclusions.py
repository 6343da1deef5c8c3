"""Takes excluded dates and times out of a series, or rolls their slots to another day.

`parse_exclusion` reads the `exclude` option. `rolled` adds a moved copy of each slot on an excluded
day, and `Excluding` then removes every excluded slot.

Slots are moved as wall times, in microseconds, and only then become instants. So a 02:30 job that
rolls off the Sunday on which clocks skip 02:30 runs at 02:30 on Monday.
"""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from datetime import date
from functools import lru_cache
from typing import NamedTuple, get_args

from celery_taskq_beat.errors import InvalidInput, quoted
from celery_taskq_beat.model import Roll, Timing, values
from celery_taskq_beat.timing.calendars import Calendar, holidays_in, read_calendar
from celery_taskq_beat.timing.cron import Cron, fields_of, parse_cron, spans_of
from celery_taskq_beat.timing.series import DAY, MICRO, Combined, Series, date_of, day_of, micros_of
from celery_taskq_beat.timing.zones import Stretch, second_at, stretch_at, wall_at

_MAX_JUMPS = 10_000
_DAY_MICROS = DAY * MICRO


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
    """Everything that a schedule leaves out, in wall time."""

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
    """A series without its excluded slots."""

    series: Series
    exclusion: Exclusion
    zone: str
    # When clocks jump forward, a skipped slot fires at the end of the gap. Each of these tells
    # whether such a slot came from a time that is not excluded.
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


def rolled(
    series: Series, walls: Series, timing: Timing, zone: str, *, from_anchor: bool
) -> "_Rolled":
    """`walls` is `series` as wall times. With `from_anchor`, its slots begin at the anchor."""
    step = 1 if values.choice("roll", timing.roll, get_args(Roll)) == "next" else -1
    origin = None
    if from_anchor and timing.anchor:
        second, micros = divmod(micros_of(timing.anchor), MICRO)
        # An anchor is itself a slot only if it is also `start_at`.
        origin = wall_at(zone, second) * MICRO + micros + (timing.anchor != timing.start_at)
    return _Rolled(series, walls, parse_exclusion(timing.exclude).days, step, zone, origin)


class _Rolled(NamedTuple):
    """A series with the moved slots added. `Excluding` then takes out those they came from."""

    series: Series
    walls: Series  # the same slots, as wall times
    days: ExcludedDays
    step: int  # 1 moves slots to later days, and -1 to earlier ones
    zone: str
    # The schedule's anchor as a wall time. A slot from before it may not roll to after it.
    origin: int | None

    def first(self, low: int, high: int) -> int | None:
        found = self.series.first(low, high)
        moved = self._first_moved(low, high if found is None else found)
        return found if moved is None else moved

    def last(self, low: int, high: int) -> int | None:
        found = self.series.last(low, high)
        moved = self._last_moved(low if found is None else found + 1, high)
        return found if moved is None else moved

    def counts(self, low: int, high: int) -> Iterator[int]:
        yield from self.series.counts(low, high)
        while (moved := self._first_moved(low, high)) is not None:
            low = moved + 1
            yield self.series.first(moved, low) is None

    def fills(self, stretch: Stretch) -> bool:
        """Whether a slot rolls to a time that the clocks jump over, or to the gap's end."""
        instant = stretch.start * MICRO
        return self._first_moved(instant, instant + 1) is not None

    def _first_moved(self, low: int, high: int) -> int | None:
        low, high, best = self._wall_from(low), self._wall_from(high), None
        start, end = self._sources(low, high)
        while low < high and (slot := self.walls.first(start, end)) is not None:
            day = slot // _DAY_MICROS
            if self.days.nearest_open(day, self.step) * _DAY_MICROS >= high:
                break
            since, until, shift = self._moved_into(day, low, high)
            if shift and (found := self.walls.first(since, until)) is not None:
                best = high = found + shift
            start = (day + 1) * _DAY_MICROS
        return None if best is None else self._instant(best)

    def _last_moved(self, low: int, high: int) -> int | None:
        low, high, best = self._wall_from(low), self._wall_from(high), None
        start, end = self._sources(low, high)
        while low < high and (slot := self.walls.last(start, end)) is not None:
            day = slot // _DAY_MICROS
            if (self.days.nearest_open(day, self.step) + 1) * _DAY_MICROS <= low:
                break
            since, until, shift = self._moved_into(day, low, high)
            if shift and (found := self.walls.last(since, until)) is not None:
                best = found + shift
                low = best + 1
            end = day * _DAY_MICROS
        return None if best is None else self._instant(best)

    def _sources(self, low: int, high: int) -> tuple[int, int]:
        """The whole days from which a slot could move into a range."""
        first, last = low // _DAY_MICROS, (high - 1) // _DAY_MICROS
        if self.step > 0:
            return (self.days.nearest_open(first - 1, -1) + 1) * _DAY_MICROS, last * _DAY_MICROS
        return (first + 1) * _DAY_MICROS, self.days.nearest_open(last + 1, 1) * _DAY_MICROS

    def _moved_into(self, day: int, low: int, high: int) -> tuple[int, int, int]:
        """The part of a day that moves into a range, and how far it moves."""
        shift = (self.days.nearest_open(day, self.step) - day) * _DAY_MICROS
        since, until = (
            max(day * _DAY_MICROS, low - shift),
            min((day + 1) * _DAY_MICROS, high - shift),
        )
        if self.origin is not None and (day + 1) * _DAY_MICROS + shift > self.origin:
            since = max(since, self.origin)
        return since, until, shift

    def _instant(self, wall: int) -> int:
        """On the first pass of a repeated hour, and at the end of a skipped one."""
        second, micros = divmod(wall, MICRO)
        instant = second_at(self.zone, second)
        is_skipped = instant + stretch_at(self.zone, instant).offset != second
        return instant * MICRO + (0 if is_skipped else micros)

    def _wall_from(self, instant: int) -> int:
        """The first wall time whose `_instant` is this one or later."""
        while (stretch := stretch_at(self.zone, instant // MICRO)).repeated:
            instant = stretch.end * MICRO
        gap = stretch.gap if instant == stretch.start * MICRO else 0
        return instant + (stretch.offset - gap) * MICRO


class WallTimes(NamedTuple):
    """What a zone's clocks show at the instants of a series."""

    series: Series
    zone: str

    def first(self, low: int, high: int) -> int | None:
        # An offset is under a day, so no slot can show an earlier time than those near this one.
        near = self.series.first(low + _DAY_MICROS, high - _DAY_MICROS)
        high = high if near is None else min(high, near + _DAY_MICROS)
        return min(self._each("first", low, high), default=None)

    def last(self, low: int, high: int) -> int | None:
        near = self.series.last(low + _DAY_MICROS, high - _DAY_MICROS)
        low = low if near is None else max(low, near - _DAY_MICROS)
        return max(self._each("last", low, high), default=None)

    def counts(self, low: int, high: int) -> Iterator[int]:
        for start, end, _ in self._stretches(low, high):
            yield from self.series.counts(start, end)

    def _each(self, which: str, low: int, high: int) -> Iterator[int]:
        for start, end, offset in self._stretches(low, high):
            if (found := getattr(self.series, which)(start, end)) is not None:
                yield found + offset

    def _stretches(self, low: int, high: int) -> Iterator[tuple[int, int, int]]:
        """The ranges of instants at which clocks show these wall times, each with its offset."""
        instant = low - _DAY_MICROS
        while instant < high + _DAY_MICROS:
            stretch = stretch_at(self.zone, instant // MICRO)
            instant, offset = stretch.end * MICRO, stretch.offset * MICRO
            yield max(stretch.start * MICRO, low - offset), min(instant, high - offset), offset
