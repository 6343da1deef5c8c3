"""Moves the slots of excluded days to the nearest day that is not excluded, at the same wall time.

Slots are moved as wall times, in microseconds, and only then become instants. So a 02:30 job that
rolls off the Sunday on which clocks skip 02:30 runs at 02:30 on Monday.
"""

from collections.abc import Iterator
from typing import NamedTuple, get_args

from celery_taskq_beat import values
from celery_taskq_beat.model import Roll, Timing
from celery_taskq_beat.rules.exclusions import ExcludedDays, parse_exclusion
from celery_taskq_beat.rules.series import DAY, MICRO, Series, micros_of
from celery_taskq_beat.rules.zones import Stretch, second_at, stretch_at, wall_at

_DAY = DAY * MICRO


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
    # Where a schedule began to count, as a wall time. Nothing is moved across it from before.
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
            day = slot // _DAY
            if self.days.nearest_open(day, self.step) * _DAY >= high:
                break
            since, until, shift = self._moved_into(day, low, high)
            if shift and (found := self.walls.first(since, until)) is not None:
                best = high = found + shift
            start = (day + 1) * _DAY
        return None if best is None else self._instant(best)

    def _last_moved(self, low: int, high: int) -> int | None:
        low, high, best = self._wall_from(low), self._wall_from(high), None
        start, end = self._sources(low, high)
        while low < high and (slot := self.walls.last(start, end)) is not None:
            day = slot // _DAY
            if (self.days.nearest_open(day, self.step) + 1) * _DAY <= low:
                break
            since, until, shift = self._moved_into(day, low, high)
            if shift and (found := self.walls.last(since, until)) is not None:
                best = found + shift
                low = best + 1
            end = day * _DAY
        return None if best is None else self._instant(best)

    def _sources(self, low: int, high: int) -> tuple[int, int]:
        """The whole days from which a slot could move into a range."""
        first, last = low // _DAY, (high - 1) // _DAY
        if self.step > 0:
            return (self.days.nearest_open(first - 1, -1) + 1) * _DAY, last * _DAY
        return (first + 1) * _DAY, self.days.nearest_open(last + 1, 1) * _DAY

    def _moved_into(self, day: int, low: int, high: int) -> tuple[int, int, int]:
        """The part of a day that moves into a range, and how far it moves."""
        shift = (self.days.nearest_open(day, self.step) - day) * _DAY
        since, until = max(day * _DAY, low - shift), min((day + 1) * _DAY, high - shift)
        if self.origin is not None and (day + 1) * _DAY + shift > self.origin:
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
        near = self.series.first(low + _DAY, high - _DAY)
        high = high if near is None else min(high, near + _DAY)
        return min(self._each("first", low, high), default=None)

    def last(self, low: int, high: int) -> int | None:
        near = self.series.last(low + _DAY, high - _DAY)
        low = low if near is None else max(low, near - _DAY)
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
        instant = low - _DAY
        while instant < high + _DAY:
            stretch = stretch_at(self.zone, instant // MICRO)
            instant, offset = stretch.end * MICRO, stretch.offset * MICRO
            yield max(stretch.start * MICRO, low - offset), min(instant, high - offset), offset
