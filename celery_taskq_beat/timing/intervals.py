"""Intervals: a grid through the anchor, so they never drift."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from celery_taskq_beat.errors import InvalidInput, quoted
from celery_taskq_beat.model import values
from celery_taskq_beat.timing.cron import parse_cron
from celery_taskq_beat.timing.series import DAY, MICRO, MIDNIGHT, Series, Times
from celery_taskq_beat.timing.wall_time import WallSeries
from celery_taskq_beat.timing.zones import second_at, wall_at

_SHORTEST = 0.001
_HOUR = 3600 * MICRO


def interval_seconds(value: object) -> float:
    seconds = values.duration("The interval", value, positive=True).total_seconds()
    if seconds < _SHORTEST:
        raise InvalidInput(f"The interval {quoted(value)} is too short. Give 1 ms or more.")
    return seconds


@lru_cache(maxsize=4096)
def step_micros(expression: str) -> int:
    return round(interval_seconds(expression) * MICRO)


def relative_unit(step: int) -> int:
    """What Celery's `relative=True` floors an interval to. Both are in microseconds."""
    return next(unit for unit in (DAY * MICRO, _HOUR, 60 * MICRO, MICRO, 1) if unit <= step)


class Grid:
    """The instants `origin + k * step`, for every whole number `k`."""

    __slots__ = ("origin", "step")

    def __init__(self, origin: int, step: int) -> None:
        self.origin = origin
        self.step = step

    def first(self, low: int, high: int) -> int | None:
        found = self._at(self._index_from(low))
        return found if found < high else None

    def last(self, low: int, high: int) -> int | None:
        found = self._at(self._index_from(high) - 1)
        return found if found >= low else None

    def counts(self, low: int, high: int) -> Iterator[int]:
        yield max(self._index_from(high) - self._index_from(low), 0)

    def _at(self, index: int) -> int:
        return self.origin + index * self.step

    def _index_from(self, instant: int) -> int:
        return -((self.origin - instant) // self.step)


class _HourGrid(Grid):
    """Stays on the hour in a zone whose clocks change by half an hour."""

    __slots__ = ("zone",)

    def __init__(self, origin: int, step: int, zone: str) -> None:
        super().__init__(origin, step)
        self.zone = zone

    def _at(self, index: int) -> int:
        second = super()._at(index) // MICRO
        past = wall_at(self.zone, second) % 3600
        # If the clocks have just changed, they never showed the start of this hour.
        was_shown = wall_at(self.zone, second - past) % 3600 == 0
        return (second - past + (0 if was_shown else 3600)) * MICRO

    def _index_from(self, instant: int) -> int:
        index = super()._index_from(instant) - 1
        while self._at(index) < instant:
            index += 1
        return index


class _Midnights(NamedTuple):
    origin: int
    every: int
    all_day: bool = False

    def matching(self, days: range) -> Iterator[tuple[int, Times]]:
        return ((day, MIDNIGHT) for day in days if (day - self.origin) % self.every == 0)


class _Without(NamedTuple):
    series: Series
    instant: int

    def first(self, low: int, high: int) -> int | None:
        found = self.series.first(low, high)
        return self.series.first(self.instant + 1, high) if found == self.instant else found

    def last(self, low: int, high: int) -> int | None:
        found = self.series.last(low, high)
        return self.series.last(low, self.instant) if found == self.instant else found

    def counts(self, low: int, high: int) -> Iterator[int]:
        yield from self.series.counts(low, min(high, self.instant))
        yield from self.series.counts(max(low, self.instant + 1), high)


def relative_series(anchor: int, step: int, zone: str) -> Series:
    """Celery floors each deadline to the unit, so after the first the step is whole units too."""
    unit = relative_unit(step)
    wall = wall_at(zone, anchor // MICRO) * MICRO + anchor % MICRO
    series: Series
    if unit == DAY * MICRO:
        day = (wall + step) // unit
        origin = second_at(zone, day * DAY) * MICRO
        series = WallSeries(_Midnights(day, step // unit), zone, "skip")
    else:
        origin, step = anchor + step - (wall + step) % unit, step - step % unit
        if step == _HOUR:
            series = WallSeries(parse_cron("0 * * * *"), zone, "auto")
        else:
            series = _HourGrid(origin, step, zone) if unit == _HOUR else Grid(origin, step)
    # The first wait can be a unit longer than the later ones, which leaves room for a stray slot.
    stray = series.last(anchor + 1, origin - unit // 2)
    return series if stray is None else _Without(series, stray)
