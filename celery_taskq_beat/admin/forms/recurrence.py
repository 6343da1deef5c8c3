"""Lets someone who does not know cron say when a schedule fires.

The picker's fields become an expression, and a stored expression fills the picker again if it is
simple enough.
"""

import re
from collections.abc import Mapping
from datetime import time, timedelta

from celery_taskq_beat.errors import InvalidInput, quoted
from celery_taskq_beat.model import Kind, values
from celery_taskq_beat.timing.instants import read_time_of_day

REPEATS = {
    "weekly": "On days of the week",
    "monthly": "Once a month",
    "interval": "At an interval",
    "expression": "By an expression",
}
DAYS = ("MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN")
MONTH_DAYS = {
    **{str(day): f"Day {day}" for day in range(1, 29)},
    **{str(day): f"Day {day}, in months that have it" for day in range(29, 32)},
    "L": "The last day",
    "LW": "The last weekday",
}
BLANK = {
    "repeat": "weekly",
    **{f"day_{day}": "on" if day in DAYS[:5] else "" for day in DAYS},
    "month_day": "1",
    "times": "09:00",
    "every": "",
    "expression": "",
}
_SIMPLE_CRON = re.compile(r"([0-9]{1,2}) ([0-9]{1,2}(?:,[0-9]{1,2})*) (\S+) \* (\S+)")
_DAY_RANGE = re.compile(r"([0-7])(?:-([0-7]))?")


class FieldError(InvalidInput):
    """A bad value, and the field to mark."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


def main_field(typed: Mapping[str, str]) -> str:
    """The field that takes the blame for an expression as a whole."""
    return {"interval": "every", "expression": "expression"}.get(typed["repeat"], "times")


def expression_of(typed: Mapping[str, str]) -> str:
    repeat = typed["repeat"]
    if repeat not in REPEATS:
        raise FieldError("repeat", "Choose how it repeats.")
    field = main_field(typed)
    if not typed[field]:
        raise FieldError(field, "Fill this in.")
    if repeat == "expression":
        return typed[field]
    if repeat == "interval":
        return f"every {re.sub('(?i)^every ', '', typed[field])}"
    if repeat == "monthly" and typed["month_day"] not in MONTH_DAYS:
        raise FieldError("month_day", "Choose a day of the month.")
    days = [day for day in DAYS if typed[f"day_{day}"]]
    if repeat == "weekly" and not days:
        raise FieldError("days", "Tick at least one day.")
    times = _times(typed[field])
    clock = f"{times[0].minute} {','.join(str(each.hour) for each in times)}"
    if repeat == "monthly":
        return f"{clock} {typed['month_day']} * *"
    weekdays = {DAYS: "*", DAYS[:5]: "MON-FRI"}.get(tuple(days), ",".join(days))
    return f"{clock} * * {weekdays}"


def _times(text: str) -> list[time]:
    try:
        parts = filter(str.strip, re.split(r"[,;]|\band\b", text))
        times = sorted({read_time_of_day(part) for part in parts} or {read_time_of_day(text)})
    except InvalidInput as error:
        raise FieldError("times", str(error)) from None
    if any(each != time(each.hour, times[0].minute) for each in times):
        raise FieldError(
            "times",
            f"The times {quoted(text)} must be whole minutes, and the same minute of each hour, "
            "as in 09:30, 17:30. For other times, make a schedule for each.",
        )
    return times


def picker_of(kind: Kind, expression: str) -> dict[str, str]:
    """The picker's fields for a stored timing."""
    picker = BLANK | {"repeat": "expression", "expression": expression}
    if kind in ("interval", "relative") and (seconds := values.seconds_in(expression)):
        return picker | {"repeat": "interval", "every": exact_span(timedelta(seconds=seconds))}
    if kind not in ("cron", "crontab") or not (found := _SIMPLE_CRON.fullmatch(expression)):
        return picker
    minute, hours, month_day, weekdays = found.groups()
    times = ", ".join(f"{hour:0>2}:{minute:0>2}" for hour in hours.split(","))
    if month_day in MONTH_DAYS and weekdays == "*":
        return picker | {"repeat": "monthly", "month_day": month_day, "times": times}
    if month_day == "*" and (days := _days_in(weekdays)):
        ticks = {f"day_{day}": "on" if day in days else "" for day in DAYS}
        return picker | ticks | {"repeat": "weekly", "times": times}
    return picker


def _days_in(field: str) -> set[str] | None:
    """The days of cron's weekday field, if it holds only days and rising ranges."""
    for number, day in enumerate(DAYS, 1):
        field = field.replace(day, str(number % 7))
    days: set[str] = set()
    for part in ("1-7" if field == "*" else field).split(","):
        found = _DAY_RANGE.fullmatch(part)
        if not found or (found[2] and found[2] <= found[1]):
            return None
        days |= {DAYS[n - 1] for n in range(int(found[1]), int(found[2] or found[1]) + 1)}
    return days


def exact_span(length: timedelta) -> str:
    """Text that reads back as the same duration."""
    hours, rest = divmod(length.seconds, 3600)
    seconds = f"{rest % 60}.{length.microseconds:06}".rstrip("0").rstrip(".")
    parts = {"d": length.days, "h": hours, "min": rest // 60, "s": seconds}
    return " ".join(f"{n} {unit}" for unit, n in parts.items() if str(n) != "0") or "0 s"
