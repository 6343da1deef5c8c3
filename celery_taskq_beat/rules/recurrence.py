"""An RRULE as a series: its defaults, where it starts and ends, and its RDATEs and EXDATEs."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from celery_taskq_beat.errors import InvalidInput, quoted
from celery_taskq_beat.model import Timing
from celery_taskq_beat.rules.exclusions import Excluding, Exclusion, parse_exclusion
from celery_taskq_beat.rules.rolling import rolled
from celery_taskq_beat.rules.rrule_pattern import Recurrence
from celery_taskq_beat.rules.rrule_text import (
    HOURLY,
    MINUTELY,
    MONTHLY,
    SECONDLY,
    WEEKLY,
    YEARLY,
    Rule,
    Stamp,
    parse_rule,
)
from celery_taskq_beat.rules.series import (
    DAY,
    END_OF_TIME,
    EPOCH,
    MICRO,
    Series,
    date_of,
    micros_of,
)
from celery_taskq_beat.rules.times import Combined
from celery_taskq_beat.rules.wall import ALL_TIME, SEARCH_YEARS, WallSeries
from celery_taskq_beat.rules.zones import second_at, wall_at

_EVERY = (tuple(range(24)), tuple(range(60)), tuple(range(60)))


def rule_series(timing: Timing, exclusion: Exclusion) -> Series:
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
    """What a rule leaves out comes from its start."""
    shown, days = date_of(start // DAY), rule.days
    given = (rule.hours, rule.minutes, rule.seconds)
    # With no DTSTART, `BYHOUR=9` means 09:00:00, whenever the schedule happened to be stored.
    rounded = not rule.start and (any(days) or any(given))
    clock = (0, 0, 0) if rounded else (start // 3600 % 24, start // 60 % 60, start % 60)
    hours, minutes, seconds = (
        part or (every if rule.frequency >= frequency else (default,))
        for part, every, frequency, default in zip(
            given, _EVERY, (HOURLY, MINUTELY, SECONDLY), clock, strict=True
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
