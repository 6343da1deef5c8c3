"""Reads RFC 5545 recurrence text. dateutil's own reader lets many mistakes pass in silence."""

import re
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from celery_taskq_beat.errors import InvalidInput, if_mistyped, quoted
from celery_taskq_beat.model import values
from celery_taskq_beat.timing.series import DAY, wall_of
from celery_taskq_beat.timing.zones import read_timezone

FREQUENCIES = ("yearly", "monthly", "weekly", "daily", "hourly", "minutely", "secondly")
YEARLY, MONTHLY, WEEKLY, DAILY, HOURLY, MINUTELY, SECONDLY = range(7)
PERIOD_SECONDS = (365 * DAY, 30 * DAY, 7 * DAY, DAY, 3600, 60, 1)
_WEEKDAYS = ("MO", "TU", "WE", "TH", "FR", "SA", "SU")
# A part whose range goes below zero counts from both ends, and has no 0.
_NUMBER_PARTS = {
    "BYMONTH": (1, 12),
    "BYWEEKNO": (-53, 53),
    "BYYEARDAY": (-366, 366),
    "BYMONTHDAY": (-31, 31),
    "BYHOUR": (0, 23),
    "BYMINUTE": (0, 59),
    "BYSECOND": (0, 59),
    "BYSETPOS": (-366, 366),
}
_PARTS = ("FREQ", "INTERVAL", "COUNT", "UNTIL", "WKST", "BYDAY", *_NUMBER_PARTS)
_LINE_START = re.compile(
    r"(?:DTSTART|RRULE|RDATE|EXDATE|TZID|EXRULE|DTEND|DURATION|BEGIN|END|SUMMARY|UID)[;:=]", re.I
)
_ZONE = re.compile(r'TZID[=:]"?([^;:"]+)"?', re.I)
_STAMP = re.compile(r"(\d{8})(?:T(\d{6})(Z)?)?", re.ASCII)


class Stamp(NamedTuple):
    wall: int
    zone: str | None  # none: the rule's
    whole_day: bool


class DayParts(NamedTuple):
    months: tuple[int, ...]
    weeks: tuple[int, ...]
    year_days: tuple[int, ...]
    month_days: tuple[int, ...]
    weekdays: tuple[tuple[int, int], ...]  # 0 is Monday; then which one, or 0 for each


class Rule(NamedTuple):
    text: str  # tidied, on one line
    frequency: int
    interval: int
    week_start: int
    days: DayParts
    hours: tuple[int, ...]
    minutes: tuple[int, ...]
    seconds: tuple[int, ...]
    positions: tuple[int, ...]
    total: int | None
    until: Stamp | None
    start: Stamp | None
    zone: str | None
    added: tuple[Stamp, ...]
    removed: tuple[Stamp, ...]


def looks_like_rule(text: str) -> bool:
    return bool(_LINE_START.match(text)) or "FREQ=" in text.upper().replace(" ", "")


@lru_cache(maxsize=2048)
def parse_rule(text: str) -> Rule:
    try:
        return _rule(_lines(text))
    except InvalidInput as error:
        raise InvalidInput(f"In the RRULE {quoted(text)}: {error}") from None


def _lines(text: str) -> list[str]:
    """Lines may be indented, folded, or run together with spaces."""
    lines: list[str] = []
    for word in text.split():
        in_rule = bool(lines) and lines[-1].startswith("RRULE:")
        if _LINE_START.match(word):
            lines.append(word.upper())
        elif not lines or (not in_rule and word.upper().partition("=")[0] in _PARTS):
            lines.append(f"RRULE:{word.upper()}")
        else:
            lines[-1] += word.upper()
    return [_ZONE.sub(lambda found: f"TZID={read_timezone(found[1])}", line) for line in lines]


def _rule(lines: list[str]) -> Rule:
    stamps: dict[str, list[Stamp]] = {"DTSTART": [], "RDATE": [], "EXDATE": []}
    bodies, zone = [], None
    for line in lines:
        head, _, body = line.partition(":")
        name, named = re.split("[;=]", head)[0], _ZONE.search(head)
        if name == "RRULE":
            bodies.append(body)
        elif name == "TZID" and named:
            zone = named[1]
        elif name in stamps and body:
            stamps[name] += [_stamp(name, item, named and named[1]) for item in body.split(",")]
        else:
            raise InvalidInput(
                f"{quoted(line)} is not supported. Give only DTSTART:, RRULE:, RDATE: and EXDATE:."
            )
    if len(bodies) != 1 or len(stamps["DTSTART"]) > 1:
        raise InvalidInput("Give exactly one RRULE line, and at most one DTSTART.")
    parts = _parts(bodies[0])
    numbers = {name: _numbers(name, parts.get(name)) for name in _NUMBER_PARTS}
    frequency = _frequency(parts.get("FREQ", ""))
    start = next(iter(stamps["DTSTART"]), None)
    if parts.get("WKST", "MO") not in _WEEKDAYS:
        raise InvalidInput(f"WKST is {quoted(parts['WKST'])}. Give one of {', '.join(_WEEKDAYS)}.")
    return Rule(
        text=lines[0].removeprefix("RRULE:") if len(lines) == 1 else " ".join(lines),
        frequency=frequency,
        interval=_interval(parts.get("INTERVAL", "1"), frequency),
        week_start=_WEEKDAYS.index(parts.get("WKST", "MO")),
        days=DayParts(
            numbers["BYMONTH"],
            numbers["BYWEEKNO"],
            numbers["BYYEARDAY"],
            numbers["BYMONTHDAY"],
            _weekdays(parts.get("BYDAY"), frequency, in_month="BYMONTH" in parts),
        ),
        hours=numbers["BYHOUR"],
        minutes=numbers["BYMINUTE"],
        seconds=numbers["BYSECOND"],
        positions=numbers["BYSETPOS"],
        total=values.count("COUNT", parts["COUNT"], least=1) if "COUNT" in parts else None,
        until=_stamp("UNTIL", parts["UNTIL"], None) if "UNTIL" in parts else None,
        start=start,
        zone=(start and start.zone) or zone,
        added=tuple(stamps["RDATE"]),
        removed=tuple(stamps["EXDATE"]),
    )


def _parts(body: str) -> dict[str, str]:
    parts: dict[str, str] = {}
    for part in filter(None, body.split(";")):
        name, _, value = part.partition("=")
        if name in ("DTSTART", "TZID"):
            raise InvalidInput(
                f"{name} goes on a line before the rule, as in "
                "'DTSTART;TZID=Europe/Paris:20270301T090000'."
            )
        if name == "BYWEEKDAY":  # dateutil's name, which looks most like BYWEEKNO
            raise InvalidInput("'BYWEEKDAY' is unknown. Write BYDAY, as in BYDAY=MO,FR.")
        if name not in _PARTS:
            raise InvalidInput(
                f"{quoted(name)} is unknown.{if_mistyped(name, _PARTS)} "
                f"Choose from: {', '.join(_PARTS)}."
            )
        if name in parts:
            raise InvalidInput(f"{name} is given twice. Give it once.")
        parts[name] = value
    if "COUNT" in parts and "UNTIL" in parts:
        raise InvalidInput("COUNT and UNTIL are both given. Keep one of them.")
    return parts


def _frequency(text: str) -> int:
    if text.lower() not in FREQUENCIES:
        raise InvalidInput(
            f"FREQ {quoted(text)} is unknown.{if_mistyped(text, FREQUENCIES)} Choose from: "
            f"{', '.join(FREQUENCIES)}. For every second one, add INTERVAL=2."
        )
    return FREQUENCIES.index(text.lower())


def _interval(text: str, frequency: int) -> int:
    interval = values.count("INTERVAL", text, least=1)
    if interval * PERIOD_SECONDS[frequency] > values.MAX_DURATION.total_seconds():
        raise InvalidInput(f"INTERVAL is {interval:,}. Give one of at most 100 years.")
    return interval


def _numbers(name: str, text: str | None) -> tuple[int, ...]:
    low, high = _NUMBER_PARTS[name]
    numbers = set()
    for item in () if text is None else text.split(","):
        number = int(item) if re.fullmatch(r"[+-]?[0-9]{1,3}", item) else high + 1
        if not low <= number <= high or (low < 0 and number == 0):
            zero = ", but not 0" if low < 0 else ""
            raise InvalidInput(f"{name} holds {quoted(item)}. Give {low} to {high}{zero}.")
        numbers.add(number)
    return tuple(sorted(numbers))


def _weekdays(text: str | None, frequency: int, in_month: bool) -> tuple[tuple[int, int], ...]:
    most = 5 if in_month or frequency == MONTHLY else 53
    weekdays = set()
    for item in () if text is None else text.split(","):
        found = re.fullmatch(rf"([+-]?0?[1-9][0-9]?)?({'|'.join(_WEEKDAYS)})", item)
        if not found or abs(int(found[1] or 0)) > most:
            raise InvalidInput(
                f"BYDAY holds {quoted(item)}. Give one of {', '.join(_WEEKDAYS)}, "
                f"after a number from -{most} to {most} if needed."
            )
        if found[1] and frequency > MONTHLY:
            raise InvalidInput(f"BYDAY={item} needs FREQ=MONTHLY or YEARLY. Or drop the number.")
        weekdays.add((_WEEKDAYS.index(found[2]), int(found[1] or 0)))
    return tuple(sorted(weekdays))


def _stamp(name: str, text: str, zone: str | None) -> Stamp:
    found = _STAMP.fullmatch(text.replace("-", "").replace(":", ""))
    try:
        shown = found and datetime.fromisoformat(f"{found[1]}T{found[2] or '000000'}")
    except ValueError:
        shown = None
    if not found or not shown or shown.year < 1900:
        raise InvalidInput(
            f"{name} {quoted(text)} is not a date from 1900 on. Write it as 20270301, "
            "20270301T090000, or 20270301T090000Z for UTC."
        )
    # Calendars write the year 9999 for "never".
    wall = wall_of(min(shown, datetime(9800, 1, 1)))
    return Stamp(wall, "UTC" if found[3] else zone, whole_day=not found[2])
