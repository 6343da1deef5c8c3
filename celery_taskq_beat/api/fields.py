"""A stored schedule's fields, as handles show them."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from celery_taskq_beat.model import (
    Call,
    CatchUp,
    DisabledBy,
    DstStrategy,
    Kind,
    Overlap,
    Owner,
    ScheduleState,
)
from celery_taskq_beat.rows import ScheduleRow
from celery_taskq_beat.runtime import Runtime


class _Column:
    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, handle: "ScheduleFields | None", _owner: type) -> Any:
        return self if handle is None else getattr(handle.row, self._name)

    def __set__(self, _handle: object, _value: object) -> None:
        raise AttributeError(f"{self._name} is read-only. Change a schedule with its update().")


def _column() -> Any:
    return _Column()


class ScheduleFields:
    """As of the latest call on this handle."""

    id: int = _column()
    actor: str = _column()
    name: str = _column()
    kind: Kind = _column()
    expression: str = _column()
    timezone: str = _column()
    dst_strategy: DstStrategy = _column()
    catch_up: CatchUp = _column()
    start_at: datetime | None = _column()
    end_at: datetime | None = _column()
    max_runs: int | None = _column()
    exclude: tuple[str, ...] = _column()
    overlap: Overlap = _column()
    identity_key: str | None = _column()
    payload_factory: str | None = _column()
    tags: tuple[str, ...] = _column()
    description: str | None = _column()
    owner: Owner = _column()
    state: ScheduleState = _column()
    disabled_by: DisabledBy | None = _column()
    disabled_note: str | None = _column()
    next_slot: datetime | None = _column()
    consecutive_failures: int = _column()
    last_fire_error: str | None = _column()
    last_fired_at: datetime | None = _column()
    run_count: int = _column()
    created_at: datetime = _column()
    updated_at: datetime = _column()

    def __init__(self, runtime: Runtime, row: ScheduleRow) -> None:
        self._runtime = runtime
        self.row = row

    def __repr__(self) -> str:
        return f"<schedule {self.actor!r} name={self.name!r} {self.expression!r} {self.state}>"

    @property
    def cron_expr(self) -> str:
        return self.row.expression

    @property
    def enabled(self) -> bool:
        return self.row.disabled_by is None and not self.row.retired

    @property
    def next_fire_at(self) -> datetime | None:
        """When the owed slot is next tried: after its jitter, or a retry's delay."""
        return self.row.due_at

    @property
    def catch_up_window(self) -> timedelta:
        return timedelta(seconds=self.row.catch_up_window)

    @property
    def jitter(self) -> timedelta:
        return timedelta(seconds=self.row.jitter)

    @property
    def call(self) -> Call:
        """Decoded on demand, so that a listing needs no encryption key."""
        return self._runtime.codec.decode(self.row.actor, self.row.payload)

    @property
    def args(self) -> Sequence[Any]:
        return self.call.args

    @property
    def static_payload(self) -> Mapping[str, Any]:
        return self.call.kwargs

    @property
    def options(self) -> Mapping[str, Any]:
        return self.call.options
