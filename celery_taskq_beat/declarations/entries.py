"""Reads the entries of `beat_schedule`."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from hashlib import blake2b
from typing import Any, NamedTuple
from uuid import UUID

from celery import Celery, beat, schedules

from celery_taskq_beat import values
from celery_taskq_beat.declarations.registry import came_after_start
from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.options import OPTIONS
from celery_taskq_beat.spec import CronScheduleSpec, check_option_names

_CELERY_KEYS = ("task", "schedule", "kwargs", "relative", "last_run_at", "total_run_count", "app")
# The others are such common words that a router or an `apply_async` override may be using them.
_NEVER_SEND_OPTIONS = OPTIONS.keys() - {"name", "args", "options", "owner", "tags", "description"}
_CANVAS_TASKS = ("celery.chain", "celery.group", "celery.chord")


class Entry(NamedTuple):
    name: str
    given: Any
    key: str = ""  # in `beat_schedule`
    is_beats_own: bool = False  # added in a running beat, so other processes cannot see it


def entries_of(app: Celery, added: Mapping[str, Any]) -> Iterator[Entry]:
    """`beat_schedule`, what was added to the scheduler, and Celery's own entries."""
    given = {**app.conf.beat_schedule, **added}
    defaults = beat.Scheduler(app, lazy=True)
    defaults.install_default_entries(given)
    taken: set[str] = set()
    for key, entry in {**given, **defaults.data}.items():
        is_beats_own = key in added or (key in given and came_after_start(app, entry))
        if isinstance(entry, beat.ScheduleEntry):
            entry = {**vars(entry), "last_run_at": None}
        elif isinstance(entry, list | tuple):
            with suppress(TypeError, ValueError):
                entry = dict(entry)
        name = declared_name(str(key), entry)
        while name in taken:  # Two keys that differed only in a memory address.
            name += "+"
        taken.add(name)
        yield Entry(name, entry, str(key), is_beats_own)


def declared_name(key: str, entry: Any) -> str:
    """A key that Celery made from a signature holds its arguments, so it is hashed."""
    task = entry.get("task") if isinstance(entry, Mapping) else None
    is_call = key.startswith(f"{task}(") or (task in _CANVAS_TASKS and "(" in key)
    if len(key) <= values.MAX_NAME_LENGTH and (not is_call or key == f"{task}()"):
        return key
    stable = re.sub(r" at 0x[0-9a-fA-F]+", "", key)
    return blake2b(stable.encode(errors="backslashreplace"), digest_size=8).hexdigest()


def spec_of(entry: Entry) -> tuple[CronScheduleSpec, datetime | None]:
    """The entry's spec, and its `last_run_at`."""
    if not isinstance(entry.given, Mapping):
        raise InvalidInput(f"It is a {type(entry.given).__name__}. Give a dict.")
    options = {key: value for key, value in entry.given.items() if key not in _CELERY_KEYS}
    check_option_names(options, also=_CELERY_KEYS)
    options["options"] = options.get("options") or None  # Celery takes any empty value for none.
    if isinstance(send := options["options"], Mapping):
        # `add_periodic_task` puts all its keywords there.
        lifted = send.keys() & _NEVER_SEND_OPTIONS - set(send.get("stamped_headers") or ())
        options = {name: send[name] for name in lifted} | options
        options["options"] = {name: send[name] for name in send if name not in lifted}
        if isinstance(send.get("task_id"), UUID):
            options["options"]["task_id"] = str(send["task_id"])
    for key in ("task", "schedule"):
        if entry.given.get(key) is None:
            raise InvalidInput(f"It has no {key!r}. Add one.")
    if payload := entry.given.get("kwargs"):
        if options.get("static_payload") is not None:
            raise InvalidInput("kwargs and static_payload are both given. Keep one.")
        options["static_payload"] = payload
    when = entry.given["schedule"]
    if entry.given.get("relative") and isinstance(when, int | float | timedelta):
        when = schedules.schedule(when, relative=True)
    options |= {"name": entry.name, "args": _arguments(options.get("args") or ())}
    options["catch_up"] = options.get("catch_up") or "latest"
    spec = CronScheduleSpec(entry.given["task"], when, **options)
    return spec, _last_run_at(entry.given.get("last_run_at") or None)


def _arguments(given: Any) -> Any:
    """Stock beat iterates over whatever it gets. Longer text is refused: `("abc")` is a slip."""
    is_whole = isinstance(given, Mapping) or (isinstance(given, str) and len(given) == 1)
    return list(given) if is_whole else given


def _last_run_at(given: Any) -> datetime | None:
    if isinstance(given, datetime) and given.year < 1970:  # a way to say "run at once"
        given = datetime(1970, 1, 1)
    return values.optional(values.instant, "last_run_at", given)
