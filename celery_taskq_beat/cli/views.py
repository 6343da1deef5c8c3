"""How schedules, slots and fires look, wherever a command prints them."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Any

from celery_taskq_beat.cli.output import Row, print_table, warn
from celery_taskq_beat.model import Fire, Kind, Timing
from celery_taskq_beat.model.options import STORED_OPTIONS
from celery_taskq_beat.reports.wording import local_time, relative, schedule_label, span
from celery_taskq_beat.timing.descriptions import describe, has_own_zone
from celery_taskq_beat.timing.parsing import seconds_first_hint

if TYPE_CHECKING:
    from celery_taskq_beat.api.handle import ScheduleHandle

_RECORDED = (
    *("id", "actor", "state", "enabled", "kind", "expression"),
    *STORED_OPTIONS,
    *("owner", "disabled_by"),
    *("disabled_note", "next_slot", "next_fire_at", "last_fired_at", "run_count"),
    *("last_succeeded_at", "failed_in_a_row"),
    *("consecutive_failures", "last_fire_error", "created_at", "updated_at"),
)
_SOURCES = {
    "schedule": "scheduled",
    "once": "one-off",
    "manual": "run by hand",
    "backfill": "backfill",
    "start": "at beat's start",
    "call": "called",
}


def schedule_record(handle: "ScheduleHandle") -> dict[str, Any]:
    """A handle's fields for JSON, without its arguments."""
    record = {name: getattr(handle, name) for name in _RECORDED}
    return record | {"words": describe(handle.kind, handle.expression, handle.exclude, handle.roll)}


def timing_lines(timing: "Timing | ScheduleHandle") -> list[str]:
    """The expression, and the same in words."""
    kind, expression, zone = timing.kind, timing.expression, timing.timezone
    if kind == "local":
        return [expression, "worked out by the beat that declares it"]
    unit = "s" if kind in ("interval", "relative") else ""
    where = "" if kind == "interval" or has_own_zone(kind, expression) else f" ({zone})"
    return [expression + unit, describe(kind, expression, timing.exclude, timing.roll) + where]


def slot_lines(slots: Iterable[datetime], zone: str, now: datetime) -> list[str]:
    lines = [(local_time(slot, zone, weekday=True), relative(slot, now)) for slot in slots]
    width = max((len(time) for time, _ in lines), default=0)
    return [f"{time:{width}}  {how_soon}" for time, how_soon in lines]


def warn_of_seconds_first(kind: Kind, expression: str) -> None:
    if hint := seconds_first_hint(kind, expression):
        warn(hint)


def print_fires(fires: Iterable[Fire], zone_of: Callable[[Fire], str], *, empty: str) -> None:
    rows = (
        Row(
            (local_time(fire.slot, zone_of(fire)), fire.state, _subject(fire)),
            (f"{fire.id}  {_course(fire)}", fire.error, _resent(fire)),
        )
        for fire in fires
    )
    print_table(("SLOT", "STATE", "TASK [NAME]"), rows, empty=empty, fixed=("SLOT", "STATE"))


def _subject(fire: Fire) -> str:
    has_own_key = fire.run_key != fire.task_id
    return schedule_label(fire.actor, fire.name or (fire.run_key if has_own_key else None))


def _course(fire: Fire) -> str:
    parts = [_SOURCES[fire.source]]
    if fire.started_at and fire.source in ("schedule", "once"):
        parts.append(f"{span(fire.started_at - fire.due_at, 1)} late")
    if fire.started_at and fire.finished_at:
        parts.append(f"took {span(fire.finished_at - fire.started_at, 1)}")
    if fire.retries:
        parts.append(f"retried {fire.retries}x")
    return ", ".join(parts)


def _resent(fire: Fire) -> str | None:
    return fire.resent_as and f"Resent as {fire.resent_as}."
