"""Hands each report to the log and to signal receivers."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import datetime
from typing import Any

from celery_taskq_beat import signals
from celery_taskq_beat.events import Event, EventName, Report, about_fire
from celery_taskq_beat.model import Outgoing
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store.database import Database
from celery_taskq_beat.values import printable

logger = logging.getLogger("celery_taskq_beat")

_CHANNELS: dict[EventName, tuple[int, Any]] = {
    "cron fired": (logging.INFO, signals.cron_fired),
    "cron fire failed": (logging.ERROR, signals.cron_fire_failed),
    "cron schedule auto-disabled": (logging.ERROR, signals.cron_schedule_auto_disabled),
    "cron-schedule-auto-disable-reverted": (
        logging.WARNING,
        signals.cron_schedule_auto_disable_reverted,
    ),
    "cron missed slots skipped": (logging.WARNING, signals.cron_missed_slots_skipped),
    "cron-fire-budget-deferred": (logging.INFO, signals.cron_fire_budget_deferred),
    "cron-overlap-suppressed": (logging.INFO, signals.cron_overlap_suppressed),
    "singleton-collision": (logging.INFO, signals.singleton_collision),
    "max-pending-exceeded": (logging.WARNING, signals.max_pending_exceeded),
}


class Reporter:
    def __init__(self, runtime: Runtime, worker_id: str) -> None:
        self.worker_id = worker_id
        # Wraps the sending of each message, and may add to its headers.
        self.around_send: Callable[[Outgoing, dict[str, Any]], AbstractContextManager[Any]] | None
        self.around_send = None

    def emit(self, report: Report) -> None:
        if logger.isEnabledFor(logging.INFO) or signals.cron_fired.receivers:
            for fire in report.fired:
                self._announce(about_fire("cron fired", fire))
        for event in report.events:
            self._announce(event)

    def beat_started(self, database: Database) -> None:
        """Called when a beat is built."""

    def beat_stopped(self) -> None:
        """Called when it closes."""

    def tick_ended(self, seconds: float) -> None:
        """Called by beat after each tick, with the time that it took."""

    def _announce(self, event: Event) -> None:
        level, signal = _CHANNELS[event.event]
        fields = {
            "actor": event.actor,
            "name": event.name,
            "schedule_id": event.schedule_id,
            "slot": event.slot,
            **event.details,
            "worker_id": self.worker_id,
        }
        if logger.isEnabledFor(level):
            pairs = (f"{key}={_shown(value)}" for key, value in fields.items() if value is not None)
            extra = {"event": event.event, "schedule_name": event.name, **fields}
            del extra["name"]  # A log record keeps that attribute for its logger.
            logger.log(level, "%s %s", event.event, " ".join(pairs), extra=extra)
        if signal.receivers:
            signal.send(sender=event.actor, event=event.event, **fields)


def _shown(value: object) -> str:
    if isinstance(value, datetime):
        return value.isoformat()
    return repr(value) if isinstance(value, str) else printable(value)
