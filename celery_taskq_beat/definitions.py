"""Turns a spec into the definition that is stored."""

from datetime import timedelta

from celery_taskq_beat.admission import policy_of
from celery_taskq_beat.model import Call
from celery_taskq_beat.rows import Definition
from celery_taskq_beat.rules.when import app_timezone
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.spec import CronScheduleSpec


class Definer:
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
        assert isinstance(spec.catch_up_window, timedelta) and isinstance(spec.jitter, timedelta)
        assert not callable(spec.payload_factory)
        return Definition(
            actor=call.actor,
            name=spec.name,
            kind=spec.kind,
            expression=spec.expression,
            timezone=spec.timezone or self._timezone or "UTC",
            dst_strategy=spec.dst_strategy,
            start_at=spec.start_at,
            end_at=spec.end_at,
            exclude=tuple(spec.exclude),
            catch_up=spec.catch_up,
            catch_up_window=spec.catch_up_window.total_seconds(),
            jitter=spec.jitter.total_seconds(),
            max_runs=spec.max_runs,
            overlap=spec.overlap,
            identity_key=spec.identity_key,
            payload_factory=spec.payload_factory,
            payload=payload,
            tags=tuple(spec.tags),
            description=spec.description,
        )
