"""Time zones: their names, and the stretches of time in which their clocks run evenly."""

import io
import re
import struct
from bisect import bisect_left
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from celery_taskq_beat.errors import InvalidInput, nearest, quoted
from celery_taskq_beat.timing.series import DAY

# Marks a zone that is given by its POSIX rule. Bare, `UTC+8` would be taken for its opposite.
POSIX_PREFIX = "TZ="
_POSIX_RULE = re.compile(r"(?=.{4,61}$)(?:[A-Za-z]+|<[\w+-]+>)[+-]?\d[\w<>+:,./-]*", re.ASCII)
_BLOCK = 128 * DAY
# zoneinfo does not list its changes, so we probe. No zone has undone a change within six days.
_PROBE = 4 * DAY
_HOUR = timedelta(hours=1)


class Stretch(NamedTuple):
    """Seconds since 1970, from `start` up to `end`, that share one UTC offset."""

    start: int
    end: int
    offset: int
    gap: int = 0  # the seconds that clocks jumped over at `start`
    repeated: bool = False  # clocks show these times for the second time


def read_timezone(value: object) -> str:
    """The IANA name of a zone given as text, in any letter case, or as a `tzinfo`."""
    name = _name_of(value) if isinstance(value, tzinfo) else value
    if not isinstance(name, str):
        raise InvalidInput(
            f"timezone {quoted(value)} has no IANA name. Give one such as 'Europe/Paris'."
        )
    if name.startswith(POSIX_PREFIX) and (zone := _from_posix(name)):
        return _name_of_offset(zone.utcoffset(None)) or name
    spelling = "_".join(name[:1000].lstrip("\ufeff").lower().split())
    if spelling in ("utc", "z"):
        return "UTC"
    names = _names()
    if spelling in names:
        return names[spelling]
    cities = [known for lower, known in names.items() if lower.endswith(f"/{spelling}")]
    raise InvalidInput(
        f"timezone {quoted(value)} is unknown."
        f"{nearest(min(cities, default=spelling[:80]), names.values())} "
        "Give an IANA name such as 'Europe/Paris'."
    )


def zone_of_city(text: str) -> str:
    """As `read_timezone`, but it also takes a zone's city alone, if no other zone has it."""
    city = f"/{'_'.join(text[:1000].lower().split())}"
    zones = [name for name in zone_names() if name.lower().endswith(city)]
    return read_timezone(zones[0] if len(zones) == 1 else text)


@cache
def zone_names() -> list[str]:
    """The zones that are named after a place, for people to choose from."""
    areas = ("Africa", "America", "Asia", "Atlantic", "Australia", "Europe", "Indian", "Pacific")
    return ["UTC", *sorted(name for name in _names().values() if name.split("/")[0] in areas)]


def _name_of(zone: tzinfo) -> object:
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):  # zoneinfo, pytz
        return name
    try:
        return _name_of_offset(zone.utcoffset(None))
    except AttributeError:  # Celery's LocalTimezone answers only for a given instant.
        return None


def _name_of_offset(offset: timedelta | None) -> str | None:
    if offset is None or offset % _HOUR or not -12 <= offset // _HOUR <= 14:
        return None
    # The Etc zones have their signs the POSIX way round.
    return f"Etc/GMT{-(offset // _HOUR):+}" if offset else "UTC"


def _from_posix(name: str) -> ZoneInfo | None:
    """zoneinfo reads a POSIX rule only as the last line of a zone file, so it gets an empty one."""
    rule = name.removeprefix(POSIX_PREFIX)
    if _POSIX_RULE.fullmatch(rule):
        empty = struct.pack(">5s15x6l6x4s", b"TZif3", 0, 0, 0, 0, 1, 4, b"UTC")
        with suppress(ValueError):
            return ZoneInfo.from_file(io.BytesIO(empty * 2 + f"\n{rule}\n".encode()), key=name)
    return None


@cache
def _names() -> dict[str, str]:
    # `localtime` is whatever the host is set to, so two beats could disagree about it.
    return {name.lower(): name for name in available_timezones() - {"localtime"}}


@cache
def zone_named(name: str) -> tzinfo:
    name = read_timezone(name)
    return UTC if name == "UTC" else _from_posix(name) or ZoneInfo(name)


def stretch_at(zone: str, second: int) -> Stretch:
    for stretch in _block(zone, second // _BLOCK):
        if second < stretch.end:
            break
    return stretch


def wall_at(zone: str, second: int) -> int:
    return second + stretch_at(zone, second).offset


def second_at(zone: str, wall: int) -> int:
    """When the zone's clocks first reach a wall time, or jump over it."""
    stretch = stretch_at(zone, wall - DAY)
    while stretch.end + stretch.offset <= wall:
        stretch = stretch_at(zone, stretch.end)
    return max(wall - stretch.offset, stretch.start)


@lru_cache(maxsize=8192)
def _block(zone: str, number: int) -> tuple[Stretch, ...]:
    start, end = number * _BLOCK, (number + 1) * _BLOCK
    stretches = _stretches(zone_named(zone), start - _PROBE, end)
    return tuple(
        stretch._replace(
            start=max(stretch.start, start),
            end=min(stretch.end, end),
            gap=stretch.gap if stretch.start >= start else 0,
        )
        for stretch in stretches
        if stretch.end > start and stretch.start < end
    )


def _stretches(zone: tzinfo, start: int, end: int) -> list[Stretch]:
    def offset_at(second: int) -> int:
        offset = datetime.fromtimestamp(second, zone).utcoffset()
        return int(offset.total_seconds()) if offset else 0

    def change_after(second: int, old: int) -> int:
        return second + bisect_left(
            range(second, second + _PROBE), True, key=lambda moment: offset_at(moment) != old
        )

    probes = [(second, offset_at(second)) for second in range(start, end + 1, _PROBE)]
    found = [Stretch(start, end, probes[0][1])]
    for (second, old), (_, new) in pairwise(probes):
        if new != old:
            change = change_after(second, old)
            found[-1] = found[-1]._replace(end=change)
            if new < old:
                found.append(Stretch(change, change + old - new, new, repeated=True))
            found.append(Stretch(change + max(old - new, 0), end, new, gap=max(new - old, 0)))
    return found
