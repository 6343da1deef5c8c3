"""Gathers what an app declares: the entries of `beat_schedule`, and its `cron()` calls."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cached_property
from hashlib import blake2b
from typing import Any, NamedTuple
from uuid import UUID

from celery import Celery, beat, schedules
from celery.beat import BeatLazyFunc

from celery_taskq_beat import compat
from celery_taskq_beat.errors import InvalidInput, nearest, quoted
from celery_taskq_beat.fires.calls import call_of
from celery_taskq_beat.model import Call, values
from celery_taskq_beat.model.options import OPTIONS, STORED_OPTIONS
from celery_taskq_beat.model.rows import LAZY_ARGUMENTS, Definition, Identity
from celery_taskq_beat.rules.reconcile import Declaration
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.schedules.definitions import DefinitionBuilder
from celery_taskq_beat.schedules.registry import (
    came_after_start,
    declared_twice,
    get_registered_crons,
)
from celery_taskq_beat.schedules.spec import CronScheduleSpec, check_option_names

_CELERY_KEYS = ("task", "schedule", "kwargs", "relative", "last_run_at", "total_run_count", "app")
# Our options that are also recognised among an entry's `apply_async` options. Those left out are
# such common words that a router or an override may be using them.
_NEVER_SEND_OPTIONS = OPTIONS.keys() - {"name", "args", "options", "owner", "tags", "description"}
_CANVAS_TASKS = ("celery.chain", "celery.group", "celery.chord")


class BeatScheduleEntry(NamedTuple):
    name: str
    given: Any
    key: str = ""  # in `beat_schedule`
    is_beat_only: bool = False  # added in a running beat, so other processes cannot see it


def entries_of(app: Celery, added: Mapping[str, Any]) -> Iterator[BeatScheduleEntry]:
    """`beat_schedule`, what was added to the scheduler, and Celery's own entries."""
    given = {**app.conf.beat_schedule, **added}
    defaults = beat.Scheduler(app, lazy=True)
    defaults.install_default_entries(given)
    taken: set[str] = set()
    for key, entry in {**given, **defaults.data}.items():
        is_beat_only = key in added or (key in given and came_after_start(app, entry))
        if isinstance(entry, beat.ScheduleEntry):
            entry = {**vars(entry), "last_run_at": None}
        elif isinstance(entry, list | tuple):
            with suppress(TypeError, ValueError):
                entry = dict(entry)
        name = declared_name(str(key), entry)
        while name in taken:  # Two keys that differed only in a memory address.
            name += "+"
        taken.add(name)
        yield BeatScheduleEntry(name, entry, str(key), is_beat_only)


def declared_name(key: str, entry: Any) -> str:
    """A key that Celery made from a signature holds its arguments, so it is hashed."""
    task = entry.get("task") if isinstance(entry, Mapping) else None
    is_call = key.startswith(f"{task}(") or (task in _CANVAS_TASKS and "(" in key)
    if len(key) <= values.MAX_NAME_LENGTH and (not is_call or key == f"{task}()"):
        return key
    stable = re.sub(r" at 0x[0-9a-fA-F]+", "", key)
    return blake2b(stable.encode(errors="backslashreplace"), digest_size=8).hexdigest()


def spec_of(entry: BeatScheduleEntry) -> tuple[CronScheduleSpec, datetime | None]:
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
    """Lists a dict or one character, as stock beat does. Longer text is a typo, refused later."""
    is_whole = isinstance(given, Mapping) or (isinstance(given, str) and len(given) == 1)
    return list(given) if is_whole else given


def _last_run_at(given: Any) -> datetime | None:
    if isinstance(given, datetime) and given.year < 1970:  # a way to say "run at once"
        given = datetime(1970, 1, 1)
    return values.optional(values.instant, "last_run_at", given)


# Beats of two releases must agree on a declaration's digest, so this list never changes. Any other
# option counts only where it is not at its default.
_ALWAYS_DIGESTED = (
    *("actor", "name", "kind", "expression", "timezone", "dst_strategy", "start_at", "end_at"),
    *("exclude", "catch_up", "catch_up_window", "jitter", "max_runs", "overlap", "identity_key"),
    *("payload_factory", "payload", "tags", "description"),
)
_DIGESTED_UNLESS_DEFAULT = {
    name: option.stored(option.default)
    for name, option in sorted(STORED_OPTIONS.items())
    if name not in _ALWAYS_DIGESTED
}
# The first character of the digest of a declaration that only beat can see, as from `beat_init`.
BEAT_ONLY_PREFIX = "+"


class Declarations:
    """All that an app declares. An invalid declaration goes to `problems`, and harms no other."""

    def __init__(self, runtime: Runtime, added: Mapping[str, Any] | None = None) -> None:
        self.by_identity: dict[Identity, Declaration] = {}
        self.local_schedules: dict[Identity, Any] = {}
        self.lazy_calls: dict[Identity, Call] = {}
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self.left_alone: dict[Identity, str] = {}  # with the stored digests
        self.codec = runtime.codec
        self._runtime = runtime
        self._builder = DefinitionBuilder(runtime)
        self._gather(added or {})

    def leave_alone(self, stored_digests: Mapping[Identity, str]) -> None:
        """Takes stored declarations as they are. Call it before reading the fingerprint."""
        self.left_alone = dict(stored_digests)
        for identity in stored_digests:
            self.by_identity.pop(identity, None)

    @cached_property
    def digests(self) -> frozenset[str]:
        return frozenset(declaration.digest for declaration in self.by_identity.values())

    @cached_property
    def fingerprint(self) -> str:
        return _digest("".join(sorted([*self.digests, *self.left_alone.values()])))

    def _gather(self, added: Mapping[str, Any]) -> None:
        app = self._runtime.app
        crons = get_registered_crons(app=app)
        beat_only: set[Identity] = set()
        for entry in entries_of(app, added):
            origin = f"The beat_schedule entry {quoted(entry.name)}"
            try:
                identity = self._add(*spec_of(entry), in_beat_schedule=True)
                if entry.is_beat_only:
                    beat_only.add(identity)
            except Exception as error:
                self.problems.append(f"{origin} will not run. {values.cause(error)}")
        for actor in sorted({actor for actor, _ in self.by_identity} - app.tasks.keys()):
            hint = nearest(actor, app.tasks) if len(self.warnings) < 20 else ""
            self.warnings.append(f"The app has no task {actor!r}; it is sent by name.{hint}")
        for spec in crons:
            try:
                identity = self._add(spec, None, in_beat_schedule=False)
                if came_after_start(app, spec):
                    beat_only.add(identity)
            except Exception as error:
                self.problems.append(f"{spec!r} will not run. {values.cause(error)}")
        for identity in beat_only:
            found = self.by_identity[identity]
            self.by_identity[identity] = found._replace(digest=BEAT_ONLY_PREFIX + found.digest[1:])

    def _add(
        self, spec: CronScheduleSpec, last_run_at: datetime | None, *, in_beat_schedule: bool
    ) -> Identity:
        runtime, codec = self._runtime, self.codec
        given = (spec.actor, spec.args, spec.static_payload, spec.options)
        call = call_of(runtime.app, *given, may_be_remote=in_beat_schedule)
        is_lazy = any(isinstance(v, BeatLazyFunc) for v in (*call.args, *call.kwargs.values()))
        owner = spec.owner or "code"
        if (is_lazy or spec.kind == "local") and owner == "operator":
            raise InvalidInput("Only its code can evaluate it, so remove owner='operator'.")
        if is_lazy and spec.payload_factory:
            raise InvalidInput("It has BeatLazyFunc arguments and a payload_factory. Keep one.")
        plain = codec.serialize(with_lazy_values(call, _placeholder) if is_lazy else call)
        definition = self._builder.define(spec, call, plain)
        if is_lazy:
            definition = definition._replace(payload_factory=LAZY_ARGUMENTS)
        digest = _digest(repr((*_digested(definition), spec.enabled, owner, codec.key_id)))
        if codec.key_id:
            definition = definition._replace(payload=codec.seal(plain))
        identity = (call.actor, spec.name)
        declaration = Declaration(
            definition, digest, spec.enabled, owner, last_run_at, in_beat_schedule
        )
        earlier = self.by_identity.setdefault(identity, declaration)
        if earlier.digest != digest:
            first = f"the beat_schedule entry {spec.name!r} ({earlier.definition.expression!r})"
            raise declared_twice(first, repr(spec), _differences(earlier.definition, definition))
        if is_lazy:
            self.lazy_calls[identity] = call
        if spec.kind == "local":
            self.local_schedules[identity] = spec.cron_expr
        return identity


def with_lazy_values(call: Call, evaluate: Callable[[Any], Any] = lambda lazy: lazy()) -> Call:
    def value_of(given: Any) -> Any:
        return evaluate(given) if isinstance(given, BeatLazyFunc) else given

    args = [value_of(value) for value in call.args]
    return call._replace(args=args, kwargs={name: value_of(v) for name, v in call.kwargs.items()})


def _placeholder(lazy: Any) -> str:
    function = compat.lazy_function(lazy)
    return f"BeatLazyFunc({getattr(function, '__qualname__', type(function).__name__)})"


def _differences(first: Definition, second: Definition) -> list[str]:
    differing = [n for n in Definition._fields if getattr(first, n) != getattr(second, n)]
    return differing or ["enabled or owner"]


def _digested(definition: Definition) -> list[object]:
    given = definition._asdict()
    chosen = [(n, given[n]) for n, usual in _DIGESTED_UNLESS_DEFAULT.items() if given[n] != usual]
    return [*(given[name] for name in _ALWAYS_DIGESTED), *chosen]


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=16).hexdigest()
