"""The zone of an app that follows its host's clock, or that has a zone with no IANA name."""

import os
import time
from contextlib import suppress
from datetime import timedelta, tzinfo
from pathlib import Path

from celery_taskq_beat import compat
from celery_taskq_beat.errors import InvalidInput, quoted
from celery_taskq_beat.timing.zones import POSIX_PREFIX, read_timezone

# What C libraries assume when a POSIX string names a summer time and gives no dates.
_DEFAULT_DATES = ",M3.2.0,M11.1.0"
_HOST_CLASSES = ("LocalTimezone", "tzlocal")  # Celery's and dateutil's


def name_of_app_zone(zone: object) -> str:
    """Takes every zone that Celery does, which is more than a schedule's `timezone` takes."""
    if type(zone).__name__ in _HOST_CLASSES or getattr(zone, "key", zone) in ("local", "localtime"):
        return host_zone()
    try:
        return read_timezone(zone)
    except InvalidInput:
        if file := compat.file_of_dateutil_zone(zone):
            return _zone_of_file(Path(file))
        if isinstance(zone, tzinfo) and (offset := zone.utcoffset(None)) is not None:
            return _fixed_zone(offset)
        raise


def host_zone() -> str:
    """Reads `TZ` and `/etc/localtime` as the C library does."""
    given = os.environ.get("TZ", "/etc/localtime").removeprefix(":")
    if os.path.isfile(given) and os.path.isabs(given):
        return _zone_of_file(Path(given))
    with suppress(InvalidInput):
        # The C library knows no other spelling of a name.
        if (name := given.removeprefix("posix/")) == read_timezone(name):
            return name
    if not time.daylight:
        return _fixed_zone(timedelta(seconds=-time.timezone))
    return _posix_zone(given if "," in given else given + _DEFAULT_DATES)


def _zone_of_file(file: Path) -> str:
    """A link into the zone database gives a name. A copy has only the rule on its last line."""
    with suppress(InvalidInput):
        name = file.resolve().as_posix().rpartition("zoneinfo/")[2]
        return read_timezone(name.removeprefix("posix/"))
    return _posix_zone(file.read_bytes().removesuffix(b"\n").rpartition(b"\n")[2].decode("latin-1"))


def _posix_zone(rule: str) -> str:
    try:
        return read_timezone(POSIX_PREFIX + rule)
    except InvalidInput:
        raise InvalidInput(
            f"The host's zone {quoted(rule)} cannot be read. Set Celery's timezone to an IANA "
            "name such as 'Europe/Paris'."
        ) from None


def _fixed_zone(offset: timedelta) -> str:
    hours, minutes = divmod(abs(offset) // timedelta(minutes=1), 60)
    sign, posix_sign = "-+" if offset < timedelta() else "+-"
    return _posix_zone(f"<{sign}{hours:02}{minutes:02}>{posix_sign}{hours}:{minutes:02}")
