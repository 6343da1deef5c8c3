"""Schedules and one-offs as the store keeps them. The fields are columns."""

from datetime import datetime
from typing import NamedTuple

from celery_taskq_beat.model import (
    CatchUp,
    DisabledBy,
    DstStrategy,
    Kind,
    Overlap,
    Owner,
    ScheduleState,
)

# The `payload_factory` of an entry with `BeatLazyFunc` arguments, which only its beat can evaluate.
LAZY_ARGUMENTS = "celery.beat.BeatLazyFunc"

Identity = tuple[str, str]


class Definition(NamedTuple):
    """The part of a schedule that users give."""

    actor: str
    name: str
    kind: Kind
    expression: str
    timezone: str
    dst_strategy: DstStrategy
    start_at: datetime | None
    end_at: datetime | None
    exclude: tuple[str, ...]
    catch_up: CatchUp
    catch_up_window: float
    jitter: float
    max_runs: int | None
    overlap: Overlap
    identity_key: str | None
    payload_factory: str | None
    payload: bytes
    tags: tuple[str, ...]
    description: str | None


class ScheduleRow(NamedTuple):
    """It starts with the fields of `Definition`, in their order."""

    actor: str
    name: str
    kind: Kind
    expression: str
    timezone: str
    dst_strategy: DstStrategy
    start_at: datetime | None
    end_at: datetime | None
    exclude: tuple[str, ...]
    catch_up: CatchUp
    catch_up_window: float
    jitter: float
    max_runs: int | None
    overlap: Overlap
    identity_key: str | None
    payload_factory: str | None
    payload: bytes
    tags: tuple[str, ...]
    description: str | None
    created_at: datetime
    updated_at: datetime
    owner: Owner = "operator"
    declaration: str | None = None
    retired: bool = False
    disabled_by: DisabledBy | None = None
    disabled_note: str | None = None
    anchor: datetime | None = None
    next_slot: datetime | None = None
    due_at: datetime | None = None
    held: bool = False
    attempts: int = 0
    deferred_at: datetime | None = None
    consecutive_failures: int = 0
    last_fire_error: str | None = None
    last_fired_at: datetime | None = None
    run_count: int = 0
    version: int = 1
    id: int = 0
    # A due backfill is its schedule's row with its own id, version and progress, and these two.
    backfill_of: int | None = None
    backfill_end: datetime | None = None

    @property
    def identity(self) -> Identity:
        return (self.actor, self.name)

    @property
    def definition(self) -> Definition:
        return Definition._make(self[: len(Definition._fields)])

    @property
    def schedule_id(self) -> int:
        return self.backfill_of or self.id

    @property
    def state(self) -> ScheduleState:
        if self.retired:
            return "retired"
        if self.disabled_by:
            return "disabled"
        return "enabled" if self.due_at else "finished"


class Progress(NamedTuple):
    """What a claim writes on a schedule. A backfill takes the fields up to `deferred_at`."""

    id: int
    version: int  # added to the stored one
    next_slot: datetime | None
    due_at: datetime | None
    held: bool
    attempts: int
    deferred_at: datetime | None
    run_count: int  # added to the stored one
    last_fired_at: datetime | None
    consecutive_failures: int
    last_fire_error: str | None
    disabled_by: DisabledBy | None = None


class OnceRow(NamedTuple):
    run_key: str
    actor: str
    run_at: datetime
    due_at: datetime
    task_id: str
    idempotency_key: str | None
    identity_key: str | None
    tags: tuple[str, ...]
    payload: bytes
    error: str | None = None
    version: int = 1
    id: int = 0
