"""What a tick, or a call, has to report once its transaction has committed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple

from celery_taskq_beat.model import FireState, NewFire, Source
from celery_taskq_beat.model.rows import ScheduleRow

EventName = Literal[
    "cron fired",
    "cron fire failed",
    "cron fire suppressed",
    "cron schedule auto-disabled",
    "cron-schedule-auto-disable-reverted",
    "cron missed slots skipped",
    "cron-fire-budget-deferred",
    "cron-overlap-suppressed",
    "singleton-collision",
    "max-pending-exceeded",
    "run failed",
    "run lost",
    "success overdue",
]


class Event(NamedTuple):
    event: EventName
    actor: str
    name: str | None
    schedule_id: int | None
    slot: datetime | None
    details: Mapping[str, Any]  # never the task's arguments


def about_schedule(
    event: EventName, row: ScheduleRow, slot: datetime | None, **details: Any
) -> Event:
    return Event(event, row.actor, row.name, row.schedule_id, slot, details)


def about_fire(event: EventName, fire: NewFire, **details: Any) -> Event:
    keyed = {} if fire.run_key is None else {"run_key": fire.run_key}
    details = {"source": fire.source, "task_id": fire.task_id, **keyed, **details}
    return Event(event, fire.actor, fire.name, fire.schedule_id, fire.slot, details)


class FinishedFire(NamedTuple):
    """The fields are columns of the fires table."""

    seen_at: datetime  # when its end was recorded
    id: str
    state: FireState
    actor: str
    name: str | None
    schedule_id: int | None
    run_key: str | None
    source: Source
    slot: datetime
    task_id: str
    sent_at: datetime | None
    started_at: datetime | None
    finished_at: datetime | None
    error: str | None


@dataclass
class Activity:
    """What one claim or call did, for logs, signals and metrics."""

    events: list[Event] = field(default_factory=list)
    fired: list[NewFire] = field(default_factory=list)  # confirmed by the broker
    lost_claims: list[str] = field(default_factory=list)  # the actor of each
    finished: list[FinishedFire] = field(default_factory=list)  # as workers recorded them
    at: datetime | None = None  # the store's time at the claim
