"""Turns specs into the definitions that are stored, with the app's zone and rules applied."""

from celery_taskq_beat.fires.admission import policy_of
from celery_taskq_beat.model import Call
from celery_taskq_beat.model.options import DURATIONS, STORED_OPTIONS
from celery_taskq_beat.model.rows import Definition
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.schedules.spec import CronScheduleSpec
from celery_taskq_beat.timing.parsing import app_timezone

# No other option is stored in another form than it is given.
_DURATIONS = [(name, each) for name, each in STORED_OPTIONS.items() if each.input in DURATIONS]


class DefinitionBuilder:
    """Looks up the app's zone, and each actor's rules, once for many specs."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._timezone: str | None = None
        self._checked: set[str] = set()

    def define(self, spec: CronScheduleSpec, call: Call, payload: bytes) -> Definition:
        if call.actor not in self._checked:
            policy_of(self._runtime.app, call.actor)
            self._checked.add(call.actor)
        if spec.overlap != "allow":
            self._runtime.require_shared(f"overlap={spec.overlap!r}")
        if not (spec.timezone or self._timezone):
            self._timezone = app_timezone(self._runtime.app)
        given = vars(spec)
        stored = {name: given[name] for name in STORED_OPTIONS}
        for name, option in _DURATIONS:
            stored[name] = option.stored(given[name])
        stored["timezone"] = spec.timezone or self._timezone or "UTC"
        return Definition(
            actor=call.actor, kind=spec.kind, expression=spec.expression, payload=payload, **stored
        )
