"""An RRULE as a pattern of wall time.

dateutil walks a rule from its start, so old rules grow slow and empty ones run to the year 9999.
It is asked here only which days of one year pass the rule's filters. Which periods INTERVAL keeps
is arithmetic.
"""

from array import array
from calendar import isleap, monthrange
from collections.abc import Iterator, Sequence
from datetime import date, datetime
from functools import cache, lru_cache
from typing import NamedTuple

from celery_taskq_beat.rules.rrule_text import (
    DAILY,
    MONTHLY,
    PERIOD_SECONDS,
    WEEKLY,
    YEARLY,
    DayParts,
)
from celery_taskq_beat.rules.series import DAY, date_of, day_of
from celery_taskq_beat.rules.times import Combined, Listed, Times


class Recurrence(NamedTuple):
    frequency: int
    interval: int
    week_start: int
    days: DayParts
    times: Combined
    positions: tuple[int, ...]
    origin: int = 0  # a period that INTERVAL keeps

    @property
    def all_day(self) -> bool:
        often = self.frequency <= DAILY or PERIOD_SECONDS[self.frequency] * self.interval <= 3600
        return often and len(self.times.hours) == 24

    def period_at(self, wall: int) -> int:
        """The number of the year, month, week or smaller unit that holds a wall time."""
        if self.frequency >= DAILY:
            return wall // PERIOD_SECONDS[self.frequency]
        if self.frequency == WEEKLY:
            return (wall // DAY + 3 - self.week_start) // 7  # 1970 began on a Thursday
        shown = date_of(wall // DAY)
        return shown.year if self.frequency == YEARLY else shown.year * 12 + shown.month - 1

    def start_of(self, period: int) -> int:
        if self.frequency >= DAILY:
            return period * PERIOD_SECONDS[self.frequency]
        if self.frequency == WEEKLY:
            return (period * 7 - 3 + self.week_start) * DAY
        year, month = (period, 0) if self.frequency == YEARLY else divmod(period, 12)
        return day_of(date(year, month + 1, 1)) * DAY

    def matching(self, days: range) -> Iterator[tuple[int, Times]]:
        for day in self._passing(days):
            period = self.period_at(day * DAY)
            wait = (self.origin - period) % self.interval
            if self.frequency > DAILY:
                unit = PERIOD_SECONDS[self.frequency]
                if wait * unit < DAY:
                    yield day, _times(self.times, unit, self.interval, wait, self.positions)
            elif not wait and not self.positions:
                yield day, self.times
            elif not wait and (chosen := _chosen(self, period).get(day)):
                yield day, Listed(chosen)

    def _passing(self, days: range) -> Iterator[int]:
        year, passing = range(0), 0
        for day in days:
            if day not in year:
                number = date_of(day).year
                opening = day_of(date(number, 1, 1))
                year = range(opening, opening + 365 + isleap(number))
                in_month = self.frequency == MONTHLY
                passing = _days_in_year(self.days, in_month, self.week_start, _twin_of(number))
            if passing >> day - year.start & 1:
                yield day


@cache
def _twin_of(year: int) -> int:
    """One year for all that share a calendar, week numbers included."""

    def shape(number: int) -> tuple[object, ...]:
        return isleap(number - 1), monthrange(number, 2)

    return next(twin for twin in range(2001, 2029) if shape(twin) == shape(year))


@lru_cache(maxsize=4096)
def _days_in_year(parts: DayParts, in_month: bool, week_start: int, year: int) -> int:
    """A bit for each day of the year that passes the filters."""
    from dateutil import rrule

    weekdays = parts.weekdays or tuple((day, 0) for day in range(7))
    opening = datetime(year, 1, 1)
    bits = 0
    # Given `MO,1TU` at once, dateutil wants a day to be both.
    for numbered in {bool(nth) for _, nth in weekdays}:
        for found in rrule.rrule(
            rrule.YEARLY,
            dtstart=opening,
            interval=10_000,  # so it stops after this year even if nothing passes
            wkst=week_start,
            bymonth=parts.months or (range(1, 13) if in_month else None),
            byweekno=parts.weeks or None,
            byyearday=parts.year_days or None,
            bymonthday=parts.month_days or None,
            byweekday=[rrule.weekday(d, n or None) for d, n in weekdays if bool(n) == numbered],
        ):
            bits |= 1 << (found - opening).days
    return bits


def _indexes(positions: tuple[int, ...], size: int) -> list[int]:
    return sorted({n - 1 if n > 0 else size + n for n in positions if abs(n) <= size})


@lru_cache(maxsize=1024)
def _chosen(rule: Recurrence, period: int) -> dict[int, list[int]]:
    """What BYSETPOS picks from a period of a day or more, by day."""
    days = list(
        rule._passing(range(rule.start_of(period) // DAY, rule.start_of(period + 1) // DAY))
    )
    each_day = rule.times.before(DAY)
    chosen: dict[int, list[int]] = {}
    for index in _indexes(rule.positions, len(days) * each_day):
        chosen.setdefault(days[index // each_day], []).append(rule.times.at(index % each_day))
    return chosen


@lru_cache(maxsize=512)
def _times(times: Combined, unit: int, interval: int, wait: int, picks: tuple[int, ...]) -> Times:
    """One day's times for a period of `unit` seconds, the first kept one being number `wait`."""
    hours, minutes, seconds = times
    if interval == 1 and not picks:
        return times
    inside = Combined((0,), minutes if unit > 60 else (0,), seconds if unit > 1 else (0,))
    size = inside.before(DAY)
    offsets = [inside.at(index) for index in (_indexes(picks, size) if picks else range(size))]
    starts: Sequence[int] = range(wait * unit, DAY, interval * unit)
    if len(hours) < 24 or (unit <= 60 and len(minutes) < 60) or (unit == 1 and len(seconds) < 60):
        starts = [
            start
            for start in starts
            if start // 3600 in hours
            and (unit > 60 or start // 60 % 60 in minutes)
            and (unit > 1 or start % 60 in seconds)
        ]
    elif len(offsets) == 1:
        return Listed(range(wait * unit + offsets[0], DAY, interval * unit))
    return Listed(array("i", [start + offset for start in starts for offset in offsets]))
