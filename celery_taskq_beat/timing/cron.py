"""Cron expressions as patterns of wall time.

croniter reads the syntax, one list item at a time: many expressions share few distinct items.
"""

import re
from calendar import monthrange
from collections.abc import Iterator
from datetime import date
from functools import lru_cache
from typing import NamedTuple

from celery_taskq_beat.errors import InvalidInput, if_mistyped, quoted
from celery_taskq_beat.timing.series import Combined, Times, date_of, day_of

MINUTE, HOUR, MONTH_DAY, MONTH, WEEKDAY, SECOND, YEAR = range(7)
FIELD_NAMES = ("minute", "hour", "day of month", "month", "weekday", "second", "year")
FIELD_RANGES = (
    *(range(60), range(24), range(1, 32), range(1, 13), range(7), range(60)),
    range(1970, 2100),
)
LAST = -1
ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
HASHED = re.compile(r"(?<![a-z])h(?![a-z])", re.IGNORECASE)
_ALLOWED = (
    "0-59",
    "0-23",
    "1-31, L for the last day, LW for the last weekday, or 15W for the weekday nearest the 15th",
    "1-12 or JAN-DEC",
    "0-7 or SUN-SAT, FRI#2 for the second Friday, or 5L for the last Friday",
    "0-59",
    "1970-2099",
)
_RANGE = re.compile(r"(\w+)-(\w+)(?:/0*[1-9]\d*)?(#\d)?")
_NEAREST = re.compile(r"(\d+)W|W(\d+)")
_LAST_WEEKDAY = re.compile(r"L?([0-7]|SUN|MON|TUE|WED|THU|FRI|SAT)L?")
_STEP = re.compile(r"\*/(\d{1,9})")
_LONGEST_MONTHS = (0, 31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
_EACH_WEEK = sum(1 << 7 * week for week in range(6))


class Field(NamedTuple):
    values: tuple[int, ...]
    bits: int  # a bit for each of the values
    free: bool = False  # written as `*` or `?`
    last_day: bool = False
    nearest: int = 0  # the day in `15W`
    nth: tuple[tuple[int, int], ...] = ()  # weekdays, and which one of the month or LAST


class Cron(NamedTuple):
    times: Combined
    month_days: Field
    months: Field
    weekdays: Field
    either_day: bool
    years: tuple[int, ...] = ()  # empty for every year

    @property
    def days(self) -> range:
        """From the start of its first year to the end of its last."""
        return range(day_of(date(self.years[0], 1, 1)), day_of(date(self.years[-1] + 1, 1, 1)))

    @property
    def all_day(self) -> bool:
        return len(self.times.hours) == 24

    def matching(self, days: range) -> Iterator[tuple[int, Times]]:
        times, day, step = self.times, days.start, days.step
        if self.month_days.free and self.months.free and not (self.weekdays.nth or self.years):
            bits = self.weekdays.bits
            for day in days:
                if bits >> (day + 4) % 7 & 1:  # 1970 began on a Thursday
                    yield day, times
            return
        while day in days:
            shown = date_of(day)
            opening, length = monthrange(shown.year, shown.month)
            eve = day - shown.day
            if shown.month in self.months.values and shown.year in (self.years or (shown.year,)):
                bits = self.days_in_month((opening + 1) % 7, length)
                for number in range(shown.day, length + 1 if step > 0 else 0, step):
                    if bits >> number & 1 and eve + number in days:
                        yield eve + number, times
            day = eve + length + 1 if step > 0 else eve

    def days_in_month(self, opening: int, length: int) -> int:
        """A bit for each matching day of a month that opens on this weekday; 0 is Sunday."""
        by_date = self.month_days.bits | self.month_days.last_day << length
        if self.month_days.nearest:
            by_date = 1 << _nearest_weekday(self.month_days.nearest, opening, length)
        by_weekday = self.weekdays.bits * _EACH_WEEK >> opening << 1
        for weekday, nth in self.weekdays.nth:
            dates = range(1 + (weekday - opening) % 7, length + 1, 7)
            if nth <= len(dates):
                by_weekday |= 1 << dates[-1 if nth == LAST else nth - 1]
        bits = by_date | by_weekday if self.either_day else by_date & by_weekday
        return bits & (2 << length) - 2


def _nearest_weekday(day: int, opening: int, length: int) -> int:
    day = min(day, length)
    weekday = (opening + day - 1) % 7
    if weekday == 6:
        return day - 1 if day > 1 else day + 2
    if weekday == 0:
        return day + 1 if day < length else day - 2
    return day


def fields_of(expression: str) -> list[str]:
    if expression.startswith("@"):
        if expression.lower() == "@reboot":
            raise InvalidInput(
                "'@reboot' is no timing. To fire when beat starts, as well as at a schedule's "
                "slots, give that schedule run_at_start=True."
            )
        if expression.lower() not in ALIASES:
            raise InvalidInput(
                f"{quoted(expression)} is unknown.{if_mistyped(expression, ALIASES)} "
                f"Choose from: {', '.join(ALIASES)}."
            )
        expression = ALIASES[expression.lower()]
    fields = expression.upper().split()
    if len(fields) not in (5, 6, 7):
        raise InvalidInput(
            f"The cron expression {quoted(expression)} needs five fields, not {len(fields)}: "
            "minute, hour, day of month, month and weekday. A sixth is the second, and a "
            "seventh the year."
        )
    return fields


@lru_cache(maxsize=4096)
def parse_cron(expression: str, both_days: bool = False, seed: str = "") -> Cron:
    """`both_days` joins the day fields with AND, as Celery's `crontab` does."""
    texts = fields_of(expression)
    # In `*/100,1-7`, the step matches only the 1st. It is there because cron joins the day fields
    # with AND when one of them starts with a star.
    first, _, others = texts[MONTH_DAY].partition(",")
    if others and _is_overlong_step(MONTH_DAY, first):
        texts[MONTH_DAY], both_days = f"1,{others}", True
    try:
        minutes, hours, month_days, months, weekdays, *optional = [
            _field(index, _unhashed(index, text, seed) if text[0] == "H" else text)
            for index, text in enumerate(texts)
        ]
    except InvalidInput as error:
        raise InvalidInput(f"In the cron expression {quoted(expression)}, {error}") from None
    times = Combined(hours.values, minutes.values, optional[0].values if optional else (0,))
    either_day = not (both_days or month_days.free or weekdays.free)
    years = optional[1].values if optional[1:] and not optional[1].free else ()
    cron = Cron(times, month_days, months, weekdays, either_day, years)
    # Every month opens on every weekday sooner or later, in a leap year too.
    if not month_days.free and not any(
        cron.days_in_month(opening, _LONGEST_MONTHS[month])
        for month in months.values
        for opening in range(7)
    ):
        raise InvalidInput(
            f"The cron expression {quoted(expression)} never fires: none of its months has such "
            "a day. Choose another day, or L for the last day of the month."
        )
    if years and not any(cron.matching(cron.days)):
        raise InvalidInput(
            f"The cron expression {quoted(expression)} never fires: none of its years has such "
            "a day. Choose another day or year."
        )
    return cron


def _unhashed(index: int, text: str, seed: str) -> str:
    from croniter.croniter import HashExpander, croniter

    if index == YEAR:
        raise _invalid(index, text)
    # A hashed day of the month must be one that every month has.
    bounded = "h(1-28)" if (index, text) == (MONTH_DAY, "H") else text.lower()
    try:
        return HashExpander(croniter).expand("", index, bounded, hash_id=seed.encode()).upper()  # type: ignore[arg-type]
    except ValueError:
        raise _invalid(index, text) from None


@lru_cache(maxsize=4096)
def _field(index: int, text: str) -> Field:
    first, *others = (_part(index, part) for part in text.split(","))
    for other in others:
        if first.nearest or other.nearest:
            raise InvalidInput(f"{quoted(text)} has W in a list. Give each day its own schedule.")
        first = Field(
            tuple(sorted({*first.values, *other.values})),
            first.bits | other.bits,
            free=first.free or other.free,
            last_day=first.last_day or other.last_day,
            nth=tuple(sorted({*first.nth, *other.nth})),
        )
    return first


@lru_cache(maxsize=4096)
def _part(index: int, text: str) -> Field:
    every = FIELD_RANGES[index]
    if re.match(r"R(?![A-Z])", text):
        raise InvalidInput("R would pick a new time at each start. Write H, which keeps its pick.")
    if _is_overlong_step(index, text):
        raise InvalidInput(
            f"the step in {quoted(text)} is longer than the {FIELD_NAMES[index]} field, which "
            f"starts over, so only {every[0]} would match. Write {every[0]} if you mean that. "
            f"A step that runs on needs an interval, or an RRULE with INTERVAL={int(text[2:])}."
        )
    if (index, text) == (MONTH_DAY, "LW"):
        return Field((), 0, nearest=31)
    if index == WEEKDAY and text.count("L") == 1 and (last := _LAST_WEEKDAY.fullmatch(text)):
        return Field((), 0, nth=((_part(WEEKDAY, last[1]).values[0], LAST),))
    try:
        expanded, nths = _expand(index, _without_equal_range(index, text))
    except ValueError:
        raise _invalid(index, text) from None
    if near := _NEAREST.fullmatch(text):
        return Field((), 0, nearest=int(near[1] or near[2]))
    if nth := {(day, LAST if n == "l" else int(n)) for day, ns in nths.items() for n in ns}:
        return Field((), 0, nth=tuple(sorted(nth)))
    values = tuple(every) if "*" in expanded else tuple(n for n in expanded if isinstance(n, int))
    bits = sum(1 << value for value in values)
    return Field(values, bits, free=text in ("*", "?"), last_day="l" in expanded)


def _is_overlong_step(index: int, text: str) -> bool:
    step = _STEP.fullmatch(text)
    return step is not None and int(step[1]) > len(FIELD_RANGES[index])


def _expand(index: int, text: str) -> tuple[list[int | str], dict[int, set[int | str]]]:
    from croniter import croniter

    if not text:
        raise ValueError(text)
    fields = ["*"] * 7
    fields[index] = text
    expanded, nths = croniter.expand(" ".join(fields))
    return list(expanded[index]), {day: set(ns) for day, ns in nths.items()}


def _without_equal_range(index: int, part: str) -> str:
    """croniter reads `9-9` as the whole field, where cron reads 9. `0-7` is the whole week."""
    found = _RANGE.fullmatch(part)
    if not found or (index == WEEKDAY and found[2] == "7" and found[1] != "7"):
        return part
    equal = _expand(index, found[1]) == _expand(index, found[2])
    return found[1] + (found[3] or "") if equal else part


def _invalid(index: int, text: str) -> InvalidInput:
    return InvalidInput(
        f"{quoted(text)} is not valid as the {FIELD_NAMES[index]}. Give {_ALLOWED[index]}; "
        "or *, a list (1,5), a range (1-5) or a step (*/5)."
    )


def spans_of(values: tuple[int, ...]) -> list[tuple[int, int]]:
    """The first and last of each run of consecutive numbers."""
    present = set(values)
    firsts = [value for value in values if value - 1 not in present]
    return list(zip(firsts, (value for value in values if value + 1 not in present), strict=True))


def step_of(index: int, values: tuple[int, ...]) -> int | None:
    """The `n` for which `*/n` gives these values, if there are several."""
    step = values[1] - values[0] if len(values) > 1 else None
    return step if step and values == tuple(FIELD_RANGES[index][::step]) else None


@lru_cache(maxsize=4096)
def field_text(index: int, numbers: frozenset[int]) -> str:
    """A short field that expands to these numbers."""
    values = tuple(sorted(numbers))
    step = step_of(index, values)
    if step and len(values) > 2 and (step == 1 or index != WEEKDAY):
        return "*" if step == 1 else f"*/{step}"
    return ",".join(
        str(first) if first == last else f"{first}{',' if last == first + 1 else '-'}{last}"
        for first, last in spans_of(values)
    )
