"""Gathers everything that an app declares."""

from collections.abc import Callable, Mapping
from datetime import datetime
from functools import cached_property
from hashlib import blake2b
from typing import Any

from celery.beat import BeatLazyFunc

from celery_taskq_beat import values
from celery_taskq_beat.calls import call_of
from celery_taskq_beat.declarations.entries import entries_of, spec_of
from celery_taskq_beat.declarations.registry import (
    came_after_start,
    declared_twice,
    get_registered_crons,
)
from celery_taskq_beat.definitions import Definer
from celery_taskq_beat.errors import InvalidInput, nearest, quoted
from celery_taskq_beat.model import Call
from celery_taskq_beat.options import STORED_OPTIONS
from celery_taskq_beat.rows import LAZY_ARGUMENTS, Definition, Identity
from celery_taskq_beat.rules.reconcile import Declaration
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.spec import CronScheduleSpec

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
# It starts the digest of a declaration that only a running beat has, as one added in `beat_init`.
BEATS_OWN = "+"


class Declarations:
    """A declaration that is invalid ends up in `problems`, and harms no other."""

    def __init__(self, runtime: Runtime, added: Mapping[str, Any] | None = None) -> None:
        self.by_identity: dict[Identity, Declaration] = {}
        self.local_schedules: dict[Identity, Any] = {}
        self.lazy_calls: dict[Identity, Call] = {}
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self.left_alone: dict[Identity, str] = {}  # with the stored digests
        self._runtime = runtime
        self._definer = Definer(runtime)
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
        beats_own: set[Identity] = set()
        for entry in entries_of(app, added):
            origin = f"The beat_schedule entry {quoted(entry.name)}"
            try:
                identity = self._add(*spec_of(entry), in_beat_schedule=True)
                if entry.is_beats_own:
                    beats_own.add(identity)
            except Exception as error:
                self.problems.append(f"{origin} will not run. {values.cause(error)}")
        for actor in sorted({actor for actor, _ in self.by_identity} - app.tasks.keys()):
            hint = nearest(actor, app.tasks) if len(self.warnings) < 20 else ""
            self.warnings.append(f"The app has no task {actor!r}; it is sent by name.{hint}")
        for spec in crons:
            try:
                identity = self._add(spec, None, in_beat_schedule=False)
                if came_after_start(app, spec):
                    beats_own.add(identity)
            except Exception as error:
                self.problems.append(f"{spec!r} will not run. {values.cause(error)}")
        for identity in beats_own:
            found = self.by_identity[identity]
            self.by_identity[identity] = found._replace(digest=BEATS_OWN + found.digest[1:])

    def _add(
        self, spec: CronScheduleSpec, last_run_at: datetime | None, *, in_beat_schedule: bool
    ) -> Identity:
        runtime, codec = self._runtime, self._runtime.codec
        given = (spec.actor, spec.args, spec.static_payload, spec.options)
        call = call_of(runtime.app, *given, may_be_remote=in_beat_schedule)
        is_lazy = any(isinstance(v, BeatLazyFunc) for v in (*call.args, *call.kwargs.values()))
        owner = spec.owner or "code"
        if (is_lazy or spec.kind == "local") and owner == "operator":
            raise InvalidInput("Only its code can evaluate it, so remove owner='operator'.")
        if is_lazy and spec.payload_factory:
            raise InvalidInput("It has BeatLazyFunc arguments and a payload_factory. Keep one.")
        plain = codec.serialize(with_lazy_values(call, _placeholder) if is_lazy else call)
        definition = self._definer.define(spec, call, plain)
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
    return f"BeatLazyFunc({getattr(lazy._func, '__qualname__', type(lazy._func).__name__)})"


def _differences(first: Definition, second: Definition) -> list[str]:
    differing = [n for n in Definition._fields if getattr(first, n) != getattr(second, n)]
    return differing or ["enabled or owner"]


def _digested(definition: Definition) -> list[object]:
    given = definition._asdict()
    chosen = [(n, given[n]) for n, usual in _DIGESTED_UNLESS_DEFAULT.items() if given[n] != usual]
    return [*(given[name] for name in _ALWAYS_DIGESTED), *chosen]


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=16).hexdigest()
