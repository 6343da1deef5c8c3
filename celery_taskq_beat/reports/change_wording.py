"""The audit trail as operators read it, in the commands and on the pages."""

from datetime import datetime, timedelta
from typing import Any

from celery_taskq_beat.model.changes import ARGUMENTS, Change, Via
from celery_taskq_beat.model.options import DURATIONS, STORED_OPTIONS
from celery_taskq_beat.reports.wording import local_time, schedule_label, span

_WAYS: dict[Via, str] = {
    "python": "application code",
    "command": "a command",
    "page": "the admin pages",
    "declaration": "a declaration in code",
    "import": "an import",
    "follow": "django-celery-beat",
    "beat": "beat",
}
_INSTANTS = {
    *(name for name, option in STORED_OPTIONS.items() if option.input == "instant"),
    *("run_at", "until", "slot", "first_slot", "last_slot"),
}
_SPANS = {name for name, option in STORED_OPTIONS.items() if option.input in DURATIONS}


def author_of(change: Change) -> str:
    """Such as `maria, through a command`, or `application code`."""
    way = _WAYS.get(change.via, change.via)
    return f"{change.who}, through {way}" if change.who else way


def subject_of(change: Change) -> str:
    if change.actor is None:
        return "everything"
    if change.run_key is not None:
        return f"{change.actor} (one-off {change.run_key})"
    return schedule_label(change.actor, change.name)


def differences_of(change: Change, zone: str = "UTC") -> list[str]:
    """A line for each field, such as `jitter: 0 s -> 30 s`."""
    lines = []
    for name, (before, after) in change.fields.items():
        if name == ARGUMENTS:
            lines.append("arguments: changed")
        elif change.action in ("deleted", "cancelled"):
            lines.append(f"{name}: was {_in_words(name, before, zone)}")
        elif before is not None:
            old, new = _in_words(name, before, zone), _in_words(name, after, zone)
            lines.append(f"{name}: {old} -> {new}")
        elif after is not None:
            lines.append(f"{name}: {_in_words(name, after, zone)}")
    return lines


def _in_words(name: str, value: Any, zone: str) -> str:
    if value is None or value == []:
        return "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if name in _INSTANTS:
        return local_time(datetime.fromisoformat(value), zone)
    return span(timedelta(seconds=value), units=4) if name in _SPANS else str(value)
