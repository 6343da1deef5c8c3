"""Turns a pattern of wall times into instants. The daylight-saving rules are all here."""

from collections.abc import Callable, Iterator
from typing import Protocol

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.model import DstStrategy
from celery_taskq_beat.timing.series import DAY, END_OF_TIME, MICRO, MIDNIGHT, Times
from celery_taskq_beat.timing.zones import Stretch, stretch_at

SEARCH_YEARS = 120
_SEARCH = SEARCH_YEARS * 366 * DAY
ALL_TIME = range(-DAY, END_OF_TIME // MICRO + DAY)

# `base + times.at(position)` for each position from the first number up to the second.
Run = tuple[int, Times, int, int]


class Pattern(Protocol):
    @property
    def all_day(self) -> bool:
        """Whether it matches in each of the 24 hours."""

    def matching(self, days: range) -> Iterator[tuple[int, Times]]:
        """The days that match, in the range's own order, each with its times."""


class WallSeries:
    """The instants at which a zone's clocks match a pattern, within a range of wall times."""

    __slots__ = ("both_passes", "excluded", "fills_gaps", "pattern", "walls", "zone")

    def __init__(
        self,
        pattern: Pattern,
        zone: str,
        strategy: DstStrategy,
        walls: range = ALL_TIME,
        excluded: Callable[[int], bool] | None = None,
    ) -> None:
        follows_clock = strategy == "auto" and pattern.all_day
        self.pattern = pattern
        self.zone = zone
        self.walls = walls
        self.excluded = excluded
        self.fills_gaps = not follows_clock
        self.both_passes = follows_clock or strategy == "allof"

    def first(self, low: int, high: int) -> int | None:
        for base, times, start, _ in self._runs(low, high, 1):
            return (base + times.at(start)) * MICRO
        return None

    def last(self, low: int, high: int) -> int | None:
        for base, times, _, stop in self._runs(low, high, -1):
            return (base + times.at(stop - 1)) * MICRO
        return None

    def counts(self, low: int, high: int) -> Iterator[int]:
        return (stop - start for _, _, start, stop in self._runs(low, high, 1))

    def _runs(self, low: int, high: int, step: int) -> Iterator[Run]:
        low = max(-(-low // MICRO), self.walls.start - DAY)
        high = min(-(-high // MICRO), self.walls.stop + DAY)
        searched = 0
        while low < high:
            stretch = stretch_at(self.zone, low if step > 0 else high - 1)
            start, end = max(low, stretch.start), min(high, stretch.end)
            low, high = (end, high) if step > 0 else (low, start)
            if stretch.repeated and not self.both_passes:
                continue
            filled = stretch.gap and start == stretch.start and self.fills(stretch)
            if filled and step > 0:
                yield start, MIDNIGHT, 0, 1
            for run in self._matches(start + bool(filled), end, stretch.offset, step):
                searched = 0
                yield run
            if filled and step < 0:
                yield start, MIDNIGHT, 0, 1
            searched += end - start
            if searched > _SEARCH:
                raise InvalidInput(
                    f"The rule never fires: nothing matches it in {SEARCH_YEARS} years. "
                    "Remove the parts that contradict each other."
                )

    def _matches(self, start: int, end: int, offset: int, step: int) -> Iterator[Run]:
        low, high = max(start + offset, self.walls.start), min(end + offset, self.walls.stop)
        first, last = low // DAY, (high - 1) // DAY
        days = range(first, last + 1) if step > 0 else range(last, first - 1, -1)
        for day, times in self.pattern.matching(days):
            midnight = day * DAY
            begin, stop = times.before(low - midnight), times.before(high - midnight)
            if begin < stop:
                yield midnight - offset, times, begin, stop

    def fills(self, stretch: Stretch) -> bool:
        """Whether a match that the clocks jumped over becomes a slot at the gap's end."""
        in_gap = self._matches(stretch.start - stretch.gap, stretch.start, stretch.offset, 1)
        return self.fills_gaps and any(
            not (self.excluded and self.excluded(base + stretch.offset + times.at(position)))
            for base, times, start, stop in in_gap
            for position in range(start, stop)
        )
