"""A schedule's expression in short English words."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.model import Kind, Roll, values
from celery_taskq_beat.timing import cron, rrule_text
from celery_taskq_beat.timing.calendars import PREFIX, calendars_in
from celery_taskq_beat.timing.cron import HOUR, MINUTE, SECOND, spans_of, step_of
from celery_taskq_beat.timing.intervals import relative_unit, step_micros
from celery_taskq_beat.timing.rrule import pattern_of
from celery_taskq_beat.timing.series import DAY, MICRO, Combined, date_of
from celery_taskq_beat.timing.solar import parse_solar

# The calendar module's names follow the host's locale.
_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_PERIODS = ("year", "month", "week", "day", "hour", "minute", "second")
_UNITS = {"day": DAY * MICRO, "hour": 3600 * MICRO, "minute": 60 * MICRO, "second": MICRO}
_MOST_TIMES_LISTED = 4
_MOST_EXCLUSIONS_LISTED = 3


@lru_cache(maxsize=1024)
def describe(
    kind: Kind, expression: str, exclude: tuple[str, ...] = (), roll: Roll = "none"
) -> str:
    """Never raises: it also labels rows that cannot be read."""
    words = _expression(kind, expression)
    if left_out := _left_out(exclude):
        words += f", except {_listed(left_out)}"
    return words + (f", rolled to the {values.printable(roll)} open day" if roll != "none" else "")


def _left_out(exclude: tuple[str, ...]) -> list[str]:
    calendars = [f"on {values.printable(name)} holidays" for name in calendars_in(exclude)]
    others = [item for item in exclude if not item.startswith(PREFIX)]
    dates = [item for item in others if re.fullmatch(r"[\d-]+", item)]
    patterns = [
        _expression("cron", item).removeprefix("every minute ").removeprefix("every second ")
        for item in others
        if item not in dates
    ]
    if len(patterns) > _MOST_EXCLUSIONS_LISTED:
        patterns = [f"at the times of {len(patterns):,} expressions"]
    if len(dates) > _MOST_EXCLUSIONS_LISTED:
        dates = [f"{len(dates):,} dates"]
    return [*patterns, *calendars, *(f"on {each}" for each in dates)]


def _expression(kind: Kind, expression: str) -> str:
    try:
        if kind == "cron" or kind == "crontab":
            return _cron(expression, both_days=kind == "crontab")
        if kind == "interval" or kind == "relative":
            return _interval(step_micros(expression), relative=kind == "relative")
        if kind == "rrule":
            return _rule(rrule_text.parse_rule(expression))
        if kind == "solar":
            return parse_solar(expression).words
    except InvalidInput:
        return "not a valid schedule"
    return values.printable(expression)


def has_own_zone(kind: Kind, expression: str) -> bool:
    """Whether it is an RRULE whose zone overrides the schedule's."""
    with suppress(InvalidInput):
        return kind == "rrule" and rrule_text.parse_rule(expression).zone is not None
    return False


def _interval(step: int, relative: bool) -> str:
    if relative:
        step -= step % relative_unit(step)
    lengths, rest = [], step
    for name, size in _UNITS.items():
        number, rest = divmod(rest, size) if size > MICRO else (rest / size, 0)
        if number:
            lengths.append(f"{number:.8g} {name}{'' if number == 1 else 's'}")
    words = f"every {lengths[0].removeprefix('1 ') if len(lengths) == 1 else ' '.join(lengths)}"
    edges = {DAY * MICRO: " at 00:00", 3600 * MICRO: " on the hour", 60 * MICRO: " on the minute"}
    return words + (edges.get(relative_unit(step), "") if relative else "")


def _cron(expression: str, both_days: bool) -> str:
    parsed = cron.parse_cron(expression, both_days, "")
    texts = enumerate(cron.fields_of(expression))
    hashed = {index: text for index, text in texts if text.startswith("H")}
    by_date, by_weekday, months = parsed.month_days, parsed.weekdays, parsed.months
    dates = weekdays = in_months = ""
    if not by_date.free:
        days = _month_days((*by_date.values, *[-1] * by_date.last_day))
        near = f"the weekday nearest the {_ordinal(by_date.nearest)}"
        near = "the last weekday" if by_date.nearest == 31 else near
        dates = _hashed(cron.MONTH_DAY, hashed) or (near if by_date.nearest else days)
    if len(by_weekday.values) < 7 or parsed.either_day:
        numbered = (*((day, 0) for day in by_weekday.values), *by_weekday.nth)
        named = _weekdays(
            [((day - 1) % 7, nth) for day, nth in numbered], bool(dates) and not parsed.either_day
        )
        weekdays = _hashed(cron.WEEKDAY, hashed) or named
    if len(months.values) < 12:
        in_months = f"in {_hashed(cron.MONTH, hashed) or _months(months.values)}"
    if dates and weekdays:
        on = f"on {dates} {'or on' if parsed.either_day else 'if it is a'} {weekdays}"
    else:
        monthly = (dates or by_weekday.nth) and not in_months and cron.MONTH_DAY not in hashed
        on = (dates or weekdays) and f"on {dates or weekdays}{' of the month' * bool(monthly)}"
    if hashed.keys() & {SECOND, MINUTE, HOUR}:
        at = _hashed_times(parsed.times, hashed)
    else:
        at = _times(parsed.times)
    if at.startswith("at ") and "every" not in at and not on:
        at = f"every day {at}"
    years = f"during {_listed(_runs(parsed.years, str))}" if parsed.years else ""
    return _spaced(at, on, in_months, years)


def _times(times: Combined) -> str:
    hours, minutes, seconds = times
    if (count := times.before(DAY)) <= _MOST_TIMES_LISTED:
        return f"at {_listed(_clock(times.at(position)) for position in range(count))}"
    if often := _regular(SECOND, seconds):
        within = "" if len(minutes) == 60 else f"during {_numbers(MINUTE, minutes)}"
        return _spaced(often, within, _during(hours))
    past = "" if seconds == (0,) else f"at {_numbers(SECOND, seconds)}"
    if often := _regular(MINUTE, minutes):
        return _spaced(often, past, _during(hours))
    if minutes != (0,) or past:
        past = f"at {_numbers(MINUTE, minutes)}{past.replace('at', ',', 1)}"
    if often := _regular(HOUR, hours):
        return _spaced(often, past)
    if count == len(hours) and len(spans_of(hours)) == 1:
        return f"every hour from {_clock(times.at(0))} to {_clock(times.at(count - 1))}"
    return f"{past or 'at minute 0'} of {_numbers(HOUR, hours)}"


def _hashed_times(times: Combined, hashed: dict[int, str]) -> str:
    def words(index: int, numbers: tuple[int, ...]) -> str:
        return _hashed(index, hashed) or _regular(index, numbers) or _numbers(index, numbers)

    fields = [(SECOND, times.seconds)] * (SECOND in hashed or times.seconds != (0,))
    fields += [(MINUTE, times.minutes), (HOUR, times.hours)]
    phrases = [words(index, numbers) for index, numbers in fields]
    return ("" if phrases[0].startswith("every") else "at ") + " of ".join(phrases)


def _hashed(index: int, hashed: dict[int, str]) -> str:
    if index not in hashed:
        return ""
    bounds, _, step = hashed[index][1:].partition("/")
    name = cron.FIELD_NAMES[index]
    words = f"{_every(int(step), name)} (hashed start)" if step else f"a hashed {name}"
    return _spaced(words, bounds)


def _regular(index: int, numbers: tuple[int, ...]) -> str:
    """`*/7` is not every 7 minutes: it starts over each hour."""
    step = step_of(index, numbers)
    even = step and len(cron.FIELD_RANGES[index]) % step == 0
    return _every(step, cron.FIELD_NAMES[index]) if step and even else ""


def _during(hours: tuple[int, ...]) -> str:
    spans = spans_of(hours)
    if len(spans) > 2:
        return f"during {_numbers(HOUR, hours)}"
    ranges = (f"from {first:02}:00 to {last:02}:59" for first, last in spans)
    return "" if len(hours) == 24 else _listed(ranges)


def _rule(rule: rrule_text.Rule) -> str:
    pattern = pattern_of(rule._replace(interval=1), rule.start.wall if rule.start else 0)
    days = pattern.days if rule.start else rule.days
    dates = _month_days(days.month_days)
    weekdays = _weekdays(days.weekdays, bool(dates))
    at = ""
    if rule.frequency > rrule_text.DAILY:
        given = ((SECOND, rule.seconds), (MINUTE, rule.minutes), (HOUR, rule.hours))
        at = ", ".join(_numbers(index, numbers) for index, numbers in given if numbers)
        at = at and f"at {at}"
    elif rule.start or any(rule.days) or rule.hours or rule.minutes or rule.seconds:
        at = _times(pattern.times)
    words = _spaced(
        _every(rule.interval, _PERIODS[rule.frequency]),
        f"on {dates} if it is a {weekdays}" if dates and weekdays else "",
        f"on {dates or weekdays}" if bool(dates) != bool(weekdays) else "",
        f"on the {_ordinals(days.year_days)} day of the year" if days.year_days else "",
        f"in the {_ordinals(days.weeks)} week" if days.weeks else "",
        f"in {_months(days.months)}" if days.months else "",
        at,
    )
    notes = (
        rule.positions and f"only the {_ordinals(rule.positions)} of these",
        rule.start and f"from {date_of(rule.start.wall // DAY)}",
        rule.until and f"until {date_of(rule.until.wall // DAY)}",
        rule.total and ("once" if rule.total == 1 else f"{rule.total:,} times"),
        rule.added and f"{len(rule.added)} added",
        rule.removed and f"{len(rule.removed)} left out",
        rule.zone and f"in {rule.zone}",
    )
    return ", ".join([words, *(note for note in notes if isinstance(note, str))])


def _weekdays(days: Iterable[tuple[int, int]], alternatives: bool) -> str:
    days = sorted(days)
    plain = _runs(tuple(day for day, nth in days if not nth), _WEEKDAYS.__getitem__)
    numbered = [f"the {_ordinal(nth)} {_WEEKDAYS[day]}" for day, nth in days if nth]
    return _listed(plain + numbered, "or" if alternatives else "and")


def _month_days(days: tuple[int, ...]) -> str:
    return f"the {_ordinals(days)}{' day' * (min(days) < 0)}" if days else ""


def _months(months: tuple[int, ...]) -> str:
    return _listed(_runs(months, lambda month: _MONTHS[month - 1]))


def _numbers(index: int, numbers: tuple[int, ...]) -> str:
    return f"{cron.FIELD_NAMES[index]}{'s' * (len(numbers) > 1)} {_listed(_runs(numbers, str))}"


def _ordinals(numbers: tuple[int, ...]) -> str:
    from_start = _runs(tuple(number for number in numbers if number > 0), _ordinal)
    return _listed(from_start + [_ordinal(number) for number in numbers if number < 0])


def _ordinal(number: int) -> str:
    if number < 0:
        return "last" if number == -1 else f"{_ordinal(-number)} last"
    ending = {1: "st", 2: "nd", 3: "rd"}.get(0 if 10 < number % 100 < 14 else number % 10, "th")
    return f"{number}{ending}"


def _runs(numbers: tuple[int, ...], name: Callable[[int], str]) -> list[str]:
    """Three or more consecutive numbers become a range."""
    words: list[str] = []
    for first, last in spans_of(numbers):
        long = last - first > 1
        words += [f"{name(first)} to {name(last)}"] if long else map(name, range(first, last + 1))
    if len(words) > 6 and len({b - a for a, b in pairwise(numbers)}) == 1:
        return [f"{words[0]}, {words[1]}, {words[2]} ... {words[-1]}"]
    return words


def _every(number: int, unit: str) -> str:
    return f"every {unit}" if number == 1 else f"every {number} {unit}s"


def _clock(second: int) -> str:
    return f"{second // 3600:02}:{second // 60 % 60:02}" + f":{second % 60:02}" * bool(second % 60)


def _listed(words: Iterable[str], joint: str = "and") -> str:
    *rest, last = list(words) or [""]
    return f"{', '.join(rest)} {joint} {last}" if rest else last


def _spaced(*phrases: str) -> str:
    return " ".join(filter(None, phrases))
