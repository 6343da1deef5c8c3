"""A stored schedule's fields, as handles show them."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from celery_taskq_beat.model import Call, DisabledBy, Kind, Owner, ScheduleState, Skip
from celery_taskq_beat.options import STORED_OPTIONS, StoredOptions
from celery_taskq_beat.rows import ScheduleRow
from celery_taskq_beat.runtime import Runtime

if TYPE_CHECKING:
    _Options = StoredOptions[timedelta, tuple[str, ...], str, str]
else:
    _Options = object  # A handle is no dataclass. Its options are added below.


class _Column:
    def __init__(self, name: str = "") -> None:
        self._name = name

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, handle: "ScheduleFields | None", _owner: type) -> Any:
        if handle is None:
            return self
        value, option = getattr(handle.row, self._name), STORED_OPTIONS.get(self._name)
        return option.shown(value) if option else value

    def __set__(self, _handle: object, _value: object) -> None:
        raise AttributeError(f"{self._name} is read-only. Change a schedule with its update().")


def _column() -> Any:
    return _Column()


class ScheduleFields(_Options):
    """The schedule's options and these fields, as of the latest call on this handle."""

    id: int = _column()
    actor: str = _column()
    kind: Kind = _column()
    expression: str = _column()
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
    def passed_over(self) -> tuple[Skip, ...]:
        """The skip records that the latest call on this handle made."""
        return self.row.passed_over or ()

    @property
    def next_fire_at(self) -> datetime | None:
        """When the owed slot is next tried: after its jitter, or a retry's delay."""
        return self.row.due_at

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


for _name in STORED_OPTIONS:
    setattr(ScheduleFields, _name, _Column(_name))
