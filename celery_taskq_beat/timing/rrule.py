"""An RRULE as a series of slots: its pattern of wall time, its bounds, RDATEs and EXDATEs.

dateutil walks a rule from its start, so old rules grow slow and empty ones run to the year 9999.
It is asked here only which days of one year pass the rule's filters. Which periods INTERVAL keeps
is arithmetic.
"""

from array import array
from bisect import bisect_left
from calendar import isleap, monthrange
from collections.abc import Iterator, Sequence
from datetime import date, datetime
from functools import cache, lru_cache
from typing import NamedTuple

from celery_taskq_beat.errors import InvalidInput, quoted
from celery_taskq_beat.model import Timing
from celery_taskq_beat.timing.exclusions import Excluding, Exclusion, parse_exclusion, rolled
from celery_taskq_beat.timing.rrule_text import (
    DAILY,
    HOURLY,
    MINUTELY,
    MONTHLY,
    PERIOD_SECONDS,
    SECONDLY,
    WEEKLY,
    YEARLY,
    DayParts,
    Rule,
    Stamp,
    parse_rule,
)
from celery_taskq_beat.timing.series import (
    DAY,
    END_OF_TIME,
    EPOCH,
    MICRO,
    Combined,
    ListedTimes,
    Series,
    Times,
    date_of,
    day_of,
    micros_of,
)
from celery_taskq_beat.timing.wall_time import ALL_TIME, SEARCH_YEARS, WallSeries
from celery_taskq_beat.timing.zones import second_at, wall_at

_ALL_CLOCK_VALUES = (tuple(range(24)), tuple(range(60)), tuple(range(60)))


class Recurrence(NamedTuple):
    """A rule's pattern of wall time, without its start and end."""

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
            elif not wait and (chosen := _by_set_position(self, period).get(day)):
                yield day, ListedTimes(chosen)

    def _passing(self, days: range) -> Iterator[int]:
        year, passing = range(0), 0
        for day in days:
            if day not in year:
                number = date_of(day).year
                opening = day_of(date(number, 1, 1))
                year = range(opening, opening + 365 + isleap(number))
                in_month = self.frequency == MONTHLY
                passing = _days_in_year(
                    self.days, in_month, self.week_start, _same_calendar_year(number)
                )
            if passing >> day - year.start & 1:
                yield day


@cache
def _same_calendar_year(year: int) -> int:
    """A fixed year with the same calendar and week numbers, so that such years share a cache."""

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
def _by_set_position(rule: Recurrence, period: int) -> dict[int, list[int]]:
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
        return ListedTimes(range(wait * unit + offsets[0], DAY, interval * unit))
    return ListedTimes(array("i", [start + offset for start in starts for offset in offsets]))


def rule_series(timing: Timing, exclusion: Exclusion) -> Series:
    """The pattern within its bounds, plus RDATEs and rolled slots, less what is excluded."""
    rule = parse_rule(timing.expression)
    zone = rule.zone or timing.timezone
    anchor = wall_at(zone, micros_of(timing.anchor or EPOCH) // MICRO)
    start = rule.start.wall if rule.start else anchor
    pattern = pattern_of(rule, start)
    if rule.total and not rule.start:
        # Storing a schedule fires nothing, so the anchor must not use up one of the COUNT.
        # An anchor that is also `start_at` does fire, if it falls on a whole second.
        start += timing.start_at != (timing.anchor or EPOCH).replace(microsecond=0)
    elif not rule.start:
        start = ALL_TIME.start
    stop = _after_count(rule, pattern, start) if rule.total else ALL_TIME.stop
    end = END_OF_TIME
    if rule.until and rule.until.zone:
        end = (rule.until.wall + 1) * MICRO
    elif rule.until:
        stop = rule.until.wall + (DAY if rule.until.whole_day else 1)
    removed = parse_exclusion(())._replace(
        removed_days=frozenset(day.wall // DAY for day in rule.removed if day.whole_day),
        walls=frozenset(_wall(stamp, zone) for stamp in rule.removed if not stamp.whole_day),
    )
    exclusion = removed._replace(days=exclusion.days, crons=exclusion.crons)
    usual_time = pattern.times.at(0) if rule.added else 0
    added = [stamp._replace(wall=stamp.wall + usual_time * stamp.whole_day) for stamp in rule.added]
    series: Series
    series = WallSeries(pattern, zone, timing.dst_strategy, range(start, stop), exclusion.covers)
    fills = [series.fills]
    if added or end < END_OF_TIME:
        instants = {second_at(stamp.zone or zone, stamp.wall) * MICRO for stamp in added}
        series = _Amended(series, end, sorted(instants))
    if timing.roll != "none":
        walls: Series = _Amended(
            WallSeries(pattern, "UTC", "auto", range(start, stop)),
            wall_at(zone, end // MICRO) * MICRO,
            sorted({_wall(stamp, zone) * MICRO for stamp in added}),
        )
        walls = Excluding(walls, removed, "UTC") if rule.removed else walls
        # A rule that takes its day and time from its anchor matches the anchor, which is no slot.
        is_anchor_a_match = not rule.start and walls.first(anchor * MICRO, anchor * MICRO + 1)
        series = rolled(series, walls, timing, zone, from_anchor=bool(is_anchor_a_match))
        fills.append(series.fills)
    return Excluding(series, exclusion, zone, fills) if any(exclusion) else series


def _wall(stamp: Stamp, zone: str) -> int:
    if stamp.zone is None or stamp.zone == zone:
        return stamp.wall
    return wall_at(zone, second_at(stamp.zone, stamp.wall))


def pattern_of(rule: Rule, start: int) -> Recurrence:
    """The rule's pattern. Parts that the rule does not give are taken from `start`."""
    shown, days = date_of(start // DAY), rule.days
    given = (rule.hours, rule.minutes, rule.seconds)
    # With no DTSTART, `BYHOUR=9` means 09:00:00, whenever the schedule happened to be stored.
    rounded = not rule.start and (any(days) or any(given))
    clock = (0, 0, 0) if rounded else (start // 3600 % 24, start // 60 % 60, start % 60)
    hours, minutes, seconds = (
        part or (every if rule.frequency >= frequency else (default,))
        for part, every, frequency, default in zip(
            given, _ALL_CLOCK_VALUES, (HOURLY, MINUTELY, SECONDLY), clock, strict=True
        )
    )
    if not (days.weeks or days.year_days or days.month_days or days.weekdays):
        if rule.frequency <= MONTHLY:
            days = days._replace(month_days=(1 if rounded and days.months else shown.day,))
        if rule.frequency == YEARLY:
            days = days._replace(months=days.months or (shown.month,))
        if rule.frequency == WEEKLY:
            days = days._replace(weekdays=((shown.weekday(), 0),))
    times = Combined(hours, minutes, seconds)
    pattern = Recurrence(rule.frequency, 1, rule.week_start, days, times, rule.positions)
    if rule.interval == 1:
        return pattern
    origin = pattern.period_at(start)
    if not rule.start:
        # Count from a period that matches, or `HOURLY;INTERVAL=2;BYHOUR=9` would fire only if
        # it was stored in an odd hour.
        found = WallSeries(pattern, "UTC", "auto").first(
            pattern.start_of(origin) * MICRO, END_OF_TIME
        )
        origin = origin if found is None else pattern.period_at(found // MICRO)
    return pattern._replace(interval=rule.interval, origin=origin % rule.interval)


def _after_count(rule: Rule, pattern: Recurrence, start: int) -> int:
    """The wall time just after the last occurrence that COUNT allows."""
    left = rule.total or 0
    days = range(start // DAY, min(start // DAY + SEARCH_YEARS * 366, ALL_TIME.stop // DAY))
    for day, times in pattern.matching(days):
        passed, size = times.before(start - day * DAY), times.before(DAY)
        if left <= size - passed:
            return day * DAY + times.at(passed + left - 1) + 1
        left -= size - passed
    if left == rule.total:
        return ALL_TIME.stop  # it never fires, which the first search reports
    raise InvalidInput(
        f"The RRULE {quoted(rule.text)} takes over {SEARCH_YEARS} years to reach its COUNT. "
        "Lower COUNT, or leave it out."
    )


class _Amended(NamedTuple):
    """A series cut off at an instant, and with other instants added."""

    series: Series
    end: int
    added: list[int]

    def first(self, low: int, high: int) -> int | None:
        found = self.series.first(low, min(high, self.end))
        return min(self._added(low, high if found is None else found), default=found)

    def last(self, low: int, high: int) -> int | None:
        found = self.series.last(low, min(high, self.end))
        return max(self._added(low if found is None else found, high), default=found)

    def counts(self, low: int, high: int) -> Iterator[int]:
        added = self._added(low, high)
        yield sum(self.series.first(one, min(one + 1, self.end)) is None for one in added)
        yield from self.series.counts(low, min(high, self.end))

    def _added(self, low: int, high: int) -> list[int]:
        return self.added[bisect_left(self.added, low) : bisect_left(self.added, high)]
