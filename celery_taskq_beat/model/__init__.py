"""The words that every layer shares. Every `datetime` here is aware and in UTC."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any, Literal, NamedTuple, Protocol

# `cron` joins the two day fields with OR, `crontab` with AND. `relative` is an interval floored
# to its unit. `local` is a schedule object that only the beat that declares it can evaluate.
Kind = Literal["cron", "crontab", "interval", "relative", "rrule", "solar", "local"]
DstStrategy = Literal["auto", "skip", "firstof", "allof"]
Roll = Literal["none", "next", "previous"]
CatchUp = Literal["all", "latest", "none"]
Overlap = Literal["allow", "skip", "buffer_one", "buffer_all", "cancel_other"]
Owner = Literal["code", "operator"]
DisabledBy = Literal["code", "operator", "auto"]
ScheduleState = Literal["enabled", "disabled", "retired", "finished"]
Source = Literal["schedule", "once", "manual", "backfill", "start", "call"]
SkipReason = Literal[
    "missed", "overlap", "singleton", "max_pending", "operator", "duplicate", "edited", "disabled"
]


class FireState(StrEnum):
    """Each is equal to its name in lower case. `rules.life_cycle` has the transitions."""

    UNSENT = "unsent"
    SENT = "sent"
    RUNNING = "running"
    RETRYING = "retrying"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    REVOKED = "revoked"
    EXPIRED = "expired"
    LOST = "lost"
    SUPPRESSED = "suppressed"

    def __repr__(self) -> str:
        return repr(self.value)


UNFINISHED = (FireState.UNSENT, FireState.SENT, FireState.RUNNING, FireState.RETRYING)
UNSUCCESSFUL = (FireState.FAILED, FireState.LOST)
# A fire in one of these states gives up its idempotency and identity keys, and may be resent.
RESENDABLE = (*UNSUCCESSFUL, FireState.SUPPRESSED)

# A sender starts no message after SEND_WINDOW and waits BROKER_TIMEOUT for an answer, so it has
# stopped before its SEND_LEASE lets another beat send the next copy.
SEND_WINDOW = timedelta(seconds=4)
BROKER_TIMEOUT = timedelta(seconds=5)
SEND_LEASE = timedelta(seconds=10)
RUN_RENEWAL = timedelta(seconds=5)
RUN_LEASE = timedelta(seconds=30)
HEARTBEAT = timedelta(seconds=5)
BEAT_LEASE = timedelta(seconds=30)


class Clock(Protocol):
    """Stands in for the database's clock, and for elapsed time, in tests."""

    def now(self) -> datetime: ...

    def monotonic(self) -> float: ...


class Timing(NamedTuple):
    """Everything that decides a schedule's slots. Equal timings share their planning."""

    kind: Kind
    expression: str  # for an interval, its seconds
    timezone: str = "UTC"
    dst_strategy: DstStrategy = "auto"
    anchor: datetime | None = None  # where an interval, or an RRULE with no DTSTART, counts from
    start_at: datetime | None = None  # inclusive
    end_at: datetime | None = None  # inclusive
    exclude: tuple[str, ...] = ()  # ISO dates, cron expressions and calendars, in local time
    seed: str = ""  # the identity, and only where an expression holds `H`
    carry: str | None = None  # slots that edits and skips have added or taken away
    roll: Roll = "none"


class Call(NamedTuple):
    """What a fire sends: one task's arguments and options, or a canvas."""

    actor: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    options: Mapping[str, Any]
    canvas: Mapping[str, Any] | None = None  # a chain, group or chord, as Celery's own dict


class NewFire(NamedTuple):
    """A fire as it is first written. The fields are columns of the fires table."""

    id: str
    task_id: str
    actor: str
    source: Source
    slot: datetime  # the schedule's slot, the one-off's `run_at`, or the time of the call
    due_at: datetime  # the slot plus its jitter
    payload: bytes | None
    schedule_id: int | None = None
    name: str | None = None
    run_key: str | None = None
    identity_key: str | None = None
    unique_until: datetime | None = None
    idempotency_key: str | None = None
    tags: tuple[str, ...] = ()


class Outgoing(NamedTuple):
    """One numbered copy of a fire, ready for the broker."""

    fire: NewFire
    copy: int
    call: Call
    early: Any = None  # its broker messages, if the publisher composed them before the slot


class Policy(NamedTuple):
    """An actor's admission rules."""

    singleton: bool = False
    max_pending: int | None = None
    unique_for: timedelta | None = None


@dataclass(frozen=True, slots=True)
class Fire:
    """One decision to run a task, as history has it.

    Attributes:
        id: The fire's id, which `get_fire` and `resend` take.
        task_id: The Celery task id that it runs under.
        actor: The task's name.
        name: The schedule's name, or `None`.
        schedule_id: The schedule's id, or `None`.
        source: What made it: `schedule`, `once`, `manual` (a run-now or a resend), `backfill`,
            `start` (`run_at_start`) or `call` (a direct call of an `Actor`).
        state: `unsent`, then `sent`, and then what its worker reports, such as `succeeded`.
        slot: The schedule's slot, the one-off's `run_at`, or the time of the call.
        due_at: The slot plus its jitter.
        run_key: The one-off's run key, or `None`.
        identity_key: The key that `unique_for` counts by, if it has one.
        idempotency_key: The key that names its execution, if it has one.
        tags: Its labels, for filters.
        copy: The number of its latest send, or 0 before the first.
        created_at: When it was stored.
        sent_at: When the broker confirmed it.
        started_at: When a worker started it.
        finished_at: When it ended.
        retries: How many times its task has been retried.
        worker: The name of the worker that started it.
        error: What went wrong, if anything did.
        resent_as: The id of the new fire that `resend` made from it.
    """

    id: str
    task_id: str
    actor: str
    name: str | None
    schedule_id: int | None
    source: Source
    state: FireState
    slot: datetime
    due_at: datetime
    run_key: str | None
    identity_key: str | None
    idempotency_key: str | None
    tags: tuple[str, ...]
    copy: int
    created_at: datetime
    sent_at: datetime | None
    started_at: datetime | None
    finished_at: datetime | None
    retries: int
    worker: str | None
    error: str | None
    resent_as: str | None


class Skip(NamedTuple):
    """Slots, or a one-off, that did not fire, and why.

    Attributes:
        actor: The task's name.
        name: The schedule's name, or `None`.
        schedule_id: The schedule's id, or `None`.
        run_key: The one-off's run key, or `None`.
        slot: The first of the slots.
        reason: `missed`, `overlap`, `singleton`, `max_pending`, `operator`, `edited` or
            `disabled`. It is `duplicate` for a one-off whose idempotency key was taken.
        slots: How many slots did not fire.
        partial: Whether counting was cut short, so that `slots` is a lower bound.
        detail: For a `duplicate`, which task has the key.
    """

    actor: str
    name: str | None
    schedule_id: int | None
    run_key: str | None
    slot: datetime
    reason: SkipReason
    slots: int = 1
    partial: bool = False
    detail: str | None = None


class Holder(NamedTuple):
    """The fire that has an idempotency or identity key."""

    fire_id: str
    task_id: str
