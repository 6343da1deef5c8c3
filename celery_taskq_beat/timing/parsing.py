"""Reads what users give as a schedule's timing into the text that is stored.

`read_when` reads the expression and `read_exclude` the exclusions. A schedule object that only code
can evaluate is stored as a description, which changes when its attributes do.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from datetime import date, datetime, time, timedelta, tzinfo
from enum import Enum
from functools import lru_cache, partial
from hashlib import blake2b
from numbers import Number
from pathlib import PurePath
from typing import Any, NoReturn
from uuid import UUID

from celery_taskq_beat.errors import InvalidInput, if_mistyped, quoted
from celery_taskq_beat.model import Kind, Timing, values
from celery_taskq_beat.timing.calendars import PREFIX, calendar_hint, read_calendar
from celery_taskq_beat.timing.cron import ALIASES, FIELD_NAMES, HASHED, field_text, parse_cron
from celery_taskq_beat.timing.exclusions import parse_exclusion
from celery_taskq_beat.timing.host_zone import name_of_app_zone
from celery_taskq_beat.timing.intervals import interval_seconds
from celery_taskq_beat.timing.quartz import refuse_quartz, seconds_first_hint
from celery_taskq_beat.timing.rrule_text import looks_like_rule, parse_rule
from celery_taskq_beat.timing.series import EPOCH
from celery_taskq_beat.timing.slots import next_slot
from celery_taskq_beat.timing.solar import Solar, looks_like_solar, parse_solar
from celery_taskq_beat.timing.zones import read_timezone

__all__ = [
    "app_timezone",
    "read_exclude",
    "read_timezone",
    "read_when",
    "seconds_first_hint",
    "seed_of",
]

MAX_EXPRESSION_LENGTH = 1000
MAX_EXCLUSIONS = 1000
_INVISIBLE = re.compile("[\ufeff\u200b]")
_EVERY = re.compile(r"@?every ?(?=(\d)?)", re.IGNORECASE)
_DATE = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)|(\d{4})(\d\d)(\d\d)", re.ASCII)
_ACCEPTED_FORMS = (
    "Give a cron expression such as '0 9 * * 1', a duration such as '90s', seconds, "
    "a timedelta, Celery's crontab, schedule or solar, or an RRULE such as 'FREQ=DAILY;BYHOUR=9'."
)
_TYPES_WITH_STABLE_REPR = (str, bytes, Number, date, time, timedelta, Enum, PurePath, UUID, range)
# What Celery attaches to a schedule as it is used.
_CELERY_ATTRIBUTES = {"_app", "app", "utc_enabled"}
_MAX_ATTRIBUTE_DEPTH = 5


def read_when(when: object, *, relative: bool = False) -> tuple[Kind, str]:
    """The kind of a schedule and its expression, as they are stored."""
    if isinstance(when, str):
        return _read_text(when, bool(relative))
    if isinstance(when, int | float | timedelta):
        return _interval(when, relative)
    return _read_object(when, relative)


def _read_object(when: Any, relative: bool) -> tuple[Kind, str]:
    from celery import schedules

    if type(when) is schedules.crontab and when.nowfun is None:
        return "crontab", _crontab_text(when)
    if type(when) is schedules.schedule and when.nowfun is None:
        return _interval(when.run_every, relative or when.relative)
    if type(when) is schedules.solar and when.nowfun is None:
        return _read_text(Solar(when.event, float(when.lat), float(when.lon)).text, False)
    if not isinstance(when, type) and callable(getattr(when, "is_due", None)):
        return "local", _describe_object(when)
    raise InvalidInput(f"{quoted(when)} is not a schedule. {_ACCEPTED_FORMS}")


def _interval(value: object, relative: bool) -> tuple[Kind, str]:
    seconds = f"{interval_seconds(value):.6f}".rstrip("0").rstrip(".")
    return "relative" if relative else "interval", seconds


def _crontab_text(when: Any) -> str:
    sets = (when.minute, when.hour, when.day_of_month, when.month_of_year, when.day_of_week)
    fields = [field_text(index, frozenset(numbers)) for index, numbers in enumerate(sets)]
    if "" in fields:
        raise InvalidInput(
            f"{quoted(when)} never fires: its {FIELD_NAMES[fields.index('')]} is empty. "
            "Give at least one value."
        )
    expression = " ".join(fields)
    parse_cron(expression, True, "")
    return expression


def _tidied(field: str, text: str) -> str:
    return " ".join(_INVISIBLE.sub("", values.text(field, text, MAX_EXPRESSION_LENGTH)).split())


@lru_cache(maxsize=4096)
def _read_text(given: str, relative: bool) -> tuple[Kind, str]:
    text = _tidied("The expression", given)
    if looks_like_rule(text):
        return "rrule", _rule_text(text)
    if looks_like_solar(text):
        return "solar", parse_solar(text).text
    if every := _EVERY.match(text):
        length = text[every.end() :]
        if values.seconds_in(length := length if every[1] else f"1 {length}") is None:
            raise InvalidInput(
                f"{quoted(given)} is not an interval. Give seconds, minutes, hours, days or weeks, "
                "as in 'every 5 minutes'. For dates and weekdays, give a cron expression."
            )
        return _interval(length, relative)
    if "*" not in text and values.seconds_in(text.removeprefix("-")) is not None:
        return _interval(text, relative)
    if " " not in text and not text.startswith("@"):
        hint = if_mistyped(text, ALIASES)
        raise InvalidInput(f"{quoted(given)} is not a schedule.{hint} {_ACCEPTED_FORMS}")
    return "cron", _cron_text(text)


def _cron_text(text: str, *, keep_seconds: bool = False) -> str:
    expression = text.replace(", ", ",").replace(" ,", ",")
    try:
        parse_cron(expression, False, "")
    except InvalidInput:
        refuse_quartz(expression, keep_seconds=keep_seconds)
        raise
    return expression.lower() if expression.startswith("@") else expression.upper()


def _rule_text(text: str) -> str:
    expression = values.text("The expression", parse_rule(text).text, MAX_EXPRESSION_LENGTH)
    try:
        slot = next_slot(Timing("rrule", expression), EPOCH - timedelta(seconds=1))
    except InvalidInput as error:
        raise InvalidInput(f"{quoted(text)} cannot be used. {error}") from None
    if slot is None:
        raise InvalidInput(
            f"The RRULE {quoted(text)} never fires: it ends before anything matches, or EXDATE "
            "removes every match. Check its dates."
        )
    return expression


def app_timezone(app: Any) -> str:
    """The zone in which Celery reads the app's crontabs."""
    if app.conf.timezone:
        return name_of_app_zone(app.conf.timezone)
    return "UTC" if app.conf.enable_utc else name_of_app_zone(app.timezone)


def read_exclude(value: object) -> tuple[str, ...]:
    """Local dates as ISO text, cron expressions and calendars, sorted and each once."""
    if value is None:
        return ()
    given = value if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
    items: set[str] = set()
    for number, item in enumerate(given):
        lines = (
            values.text("exclude", item, 10**6).splitlines() if isinstance(item, str) else [item]
        )
        items.update(
            _exclusion(line) for line in lines if not isinstance(line, str) or line.strip()
        )
        if max(number + 1, len(items)) > MAX_EXCLUSIONS:
            raise InvalidInput(
                f"exclude has over {MAX_EXCLUSIONS:,} items. Write recurring ones as cron "
                "expressions, such as '* * 25 12 *'."
            )
    return tuple(sorted(items))


def _exclusion(item: object) -> str:
    if isinstance(item, date) and not isinstance(item, datetime):
        return item.isoformat()
    return _exclusion_text(item) if isinstance(item, str) else _refuse_exclusion(item, "")


@lru_cache(maxsize=4096)
def _exclusion_text(item: str) -> str:
    text = _tidied("exclude", item)
    if calendar := read_calendar(text):
        return PREFIX + calendar.name
    if found := _DATE.fullmatch(text):
        text = "-".join(part.zfill(2) for part in found.groups() if part)
        parse_exclusion((text,))
        return text
    if text.count(" ") < 3 and not text.startswith("@"):
        _refuse_exclusion(item, calendar_hint(re.sub(r"(?i)^holidays?", "", text)))
    if HASHED.search(text):
        raise InvalidInput(f"exclude {quoted(item)} holds H. Give the times to exclude as numbers.")
    # As an exclusion, five fields mean the whole minute, so a second of 0 cannot be left out.
    return _cron_text(text, keep_seconds=True)


def _refuse_exclusion(item: object, hint: str) -> NoReturn:
    raise InvalidInput(
        f"exclude {quoted(item)} is not a date, a cron expression or a calendar.{hint} Give a date "
        "with no time and the year first, as '2027-12-25', an expression such as "
        "'* * * * SAT,SUN', or a calendar such as 'holidays:US'."
    )


def seed_of(actor: str, name: str, expression: str) -> str:
    """What an `H` field is hashed from. Without an `H` it is empty, so plans are shared."""
    return f"{actor}\n{name}" if "H" in expression and _uses_hash(expression) else ""


@lru_cache(maxsize=4096)
def _uses_hash(expression: str) -> bool:
    return HASHED.search(expression) is not None


def _describe_object(when: Any) -> str:
    """Attributes may hold secrets, so only a digest of them is shown."""
    digest = blake2b(_stable_text(when, _MAX_ATTRIBUTE_DEPTH).encode(), digest_size=6).hexdigest()
    return f"{type(when).__name__[:200]} #{digest}"


def _stable_text(value: object, depth: int) -> str:
    if value is None or isinstance(value, _TYPES_WITH_STABLE_REPR):
        return ascii(str(value))
    if isinstance(value, tzinfo):
        return str(getattr(value, "key", None) or getattr(value, "zone", value.utcoffset(None)))
    if depth:
        if isinstance(value, Mapping):
            return _stable_text({_stable_text(pair, depth) for pair in value.items()}, depth)
        if isinstance(value, set | frozenset):
            return ",".join(sorted(_stable_text(item, depth - 1) for item in value))
        if isinstance(value, list | tuple):
            return f"[{','.join(_stable_text(item, depth - 1) for item in value)}]"
        if isinstance(value, partial):
            return _stable_text((value.func, value.args, value.keywords), depth)
        if not isinstance(value, type) and (hasattr(value, "is_due") or is_dataclass(value)):
            return type(value).__qualname__ + _stable_text(_attributes(value), depth - 1)
    # Any other object, such as a client or a lock, may differ from process to process.
    return ascii(getattr(value, "__qualname__", type(value).__qualname__))


def _attributes(value: object) -> dict[str, object]:
    slots = [name for base in type(value).__mro__ for name in getattr(base, "__slots__", ())]
    found = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    found |= getattr(value, "__dict__", {})
    # Celery caches the app's zone under the name that subclasses use for a zone of their own.
    if "tz" in found and found["tz"] == getattr(getattr(value, "app", None), "timezone", None):
        del found["tz"]
    return {name: item for name, item in found.items() if name not in _CELERY_ATTRIBUTES}
