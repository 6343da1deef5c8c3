"""Spots cron expressions in the dialects of Quartz, Spring and EventBridge, and rewrites them.

A rewritten expression must have the same slots. Where that is in doubt, none is offered.
"""

import re

from celery_taskq_beat.errors import InvalidInput, quoted
from celery_taskq_beat.model import Kind
from celery_taskq_beat.timing.cron import MONTH_DAY, WEEKDAY, parse_cron

_WEEKDAY_NUMBER = re.compile(r"(?<![#/\d])\d+")
_DAY_NAMES = dict(zip("1234567", ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"), strict=True))


def refuse_quartz(expression: str, *, keep_seconds: bool = False) -> None:
    """For an expression that is not valid here: raises if it is valid in another dialect."""
    fields = expression.upper().split()
    if len(fields) in (6, 7) and (advice := _seconds_first(fields, keep_seconds)):
        raise InvalidInput(
            f"The cron expression {quoted(expression)} has its seconds first, as in Quartz. "
            f"Here they come after the weekday, so {advice}"
        ) from None
    if len(fields) == 6 and re.match(r"\d{4}", fields[5]) and (advice := _year_sixth(fields)):
        raise InvalidInput(
            f"The cron expression {quoted(expression)} has a year where the second belongs. "
            f"Here the year is a seventh field, so {advice}"
        ) from None


def seconds_first_hint(kind: Kind, expression: str) -> str | None:
    """A sentence for an expression that is valid, but was probably meant the other way."""
    fields = expression.split()
    if kind != "cron" or len(fields) < 6 or set(fields[:6]) == {"*"}:
        return None
    reading = f"The sixth field of {quoted(expression)} is read as seconds."
    if fields[5:] == ["*"] and "?" in (fields[MONTH_DAY], fields[WEEKDAY]):
        advice = _year_sixth(fields)
        return advice and f"{reading} If you meant years, as in EventBridge, {advice}"
    like_weekdays = re.fullmatch(r"[0-7]([-,][0-7])+", fields[5]) or (
        re.fullmatch(r"[1-7]", fields[5]) and fields[0] == "0" and fields[2] != "*"
    )
    if (fields[5] == "*" or like_weekdays) and (advice := _seconds_first(fields)):
        return f"{reading} If you meant the first, as in Quartz, {advice}"
    return None


def _seconds_first(fields: list[str], keep_seconds: bool = False) -> str | None:
    second, *rest = fields
    # Spring has no year.
    return _advice(rest[:5], second, rest[5:], keep_seconds, may_be_spring=len(fields) == 6)


def _year_sixth(fields: list[str]) -> str | None:
    if "?" not in fields and _WEEKDAY_NUMBER.search(fields[WEEKDAY]):  # not EventBridge's
        return "put a second, such as 0, before it."
    return _advice(fields[:5], "0", fields[5:], False, may_be_spring=False)


def _advice(
    five: list[str], second: str, year: list[str], keep_seconds: bool, *, may_be_spring: bool
) -> str | None:
    *front, weekday = ("*" if field == "?" else field for field in five)
    year = [] if year == ["*"] else year
    back = [second, *year] if year or keep_seconds or second != "0" else []

    def written(weekday: str) -> str | None:
        try:
            parse_cron(text := " ".join([*front, weekday, *back]))
        except InvalidInput:
            return None
        return quoted(text, 200)

    as_numbered = written(weekday)
    from_sunday = written(_WEEKDAY_NUMBER.sub(lambda n: _DAY_NAMES.get(n[0], "none"), weekday))
    if not (as_numbered or from_sunday):
        return None
    day = front[MONTH_DAY]
    if "*" not in (day, weekday) or "/" in weekday or re.fullmatch(r"(29|3[01])W", day):
        return "move that field. Its days are read differently too: check with `celery taskq next`."
    if as_numbered == from_sunday or not (from_sunday and may_be_spring):
        return f"write {from_sunday or as_numbered}."
    return (
        f"write {from_sunday} if 1 stands for Sunday, as in Quartz, "
        f"or {as_numbered} if it stands for Monday, as in Spring."
    )
