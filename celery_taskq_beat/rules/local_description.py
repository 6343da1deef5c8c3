"""Names a schedule object that cannot be stored, alike in every process that declares it."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from datetime import date, time, timedelta, tzinfo
from enum import Enum
from functools import partial
from hashlib import blake2b
from numbers import Number
from pathlib import PurePath
from typing import Any
from uuid import UUID

_PLAIN = (str, bytes, Number, date, time, timedelta, Enum, PurePath, UUID, range)
# What Celery attaches to a schedule as it is used.
_ATTACHED = {"_app", "app", "utc_enabled"}
_DEPTH = 5


def local_description(when: Any) -> str:
    """Attributes may hold secrets, so only a digest of them is shown."""
    from celery.schedules import solar

    if type(when) is solar and when.nowfun is None:
        return f"solar {when.event} at latitude {when.lat}, longitude {when.lon}"
    digest = blake2b(_stable(when, _DEPTH).encode(), digest_size=6).hexdigest()
    return f"{type(when).__name__[:200]} #{digest}"


def _stable(value: object, depth: int) -> str:
    if value is None or isinstance(value, _PLAIN):
        return ascii(str(value))
    if isinstance(value, tzinfo):
        return str(getattr(value, "key", None) or getattr(value, "zone", value.utcoffset(None)))
    if depth:
        if isinstance(value, Mapping):
            return _stable({_stable(pair, depth) for pair in value.items()}, depth)
        if isinstance(value, set | frozenset):
            return ",".join(sorted(_stable(item, depth - 1) for item in value))
        if isinstance(value, list | tuple):
            return f"[{','.join(_stable(item, depth - 1) for item in value)}]"
        if isinstance(value, partial):
            return _stable((value.func, value.args, value.keywords), depth)
        if not isinstance(value, type) and (hasattr(value, "is_due") or is_dataclass(value)):
            return type(value).__qualname__ + _stable(_attributes(value), depth - 1)
    # Any other object, such as a client or a lock, may differ from process to process.
    return ascii(getattr(value, "__qualname__", type(value).__qualname__))


def _attributes(value: object) -> dict[str, object]:
    slots = [name for base in type(value).__mro__ for name in getattr(base, "__slots__", ())]
    found = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    found |= getattr(value, "__dict__", {})
    # Celery caches the app's zone under the name that subclasses use for a zone of their own.
    if "tz" in found and found["tz"] == getattr(getattr(value, "app", None), "timezone", None):
        del found["tz"]
    return {name: item for name, item in found.items() if name not in _ATTACHED}
