"""What the audit trail says about a schedule that is created, edited or deleted."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from celery_taskq_beat.model.changes import ARGUMENTS, ChangeAction, Fields, NewChange
from celery_taskq_beat.model.options import STORED_OPTIONS
from celery_taskq_beat.model.rows import Progress, ScheduleRow

# Each field that is recorded, with the value that goes without saying in a new schedule.
_USUAL: dict[str, Any] = {
    "expression": None,
    "kind": "cron",
    **{name: each.stored(each.default) for name, each in STORED_OPTIONS.items() if name != "name"},
    "owner": "operator",
    "retired": False,
    "disabled_by": None,
    "disabled_note": None,
}
_values = attrgetter(*_USUAL)
_EDITABLE = ("actor", *_USUAL)  # A declaration may change its task.
_editable_values = attrgetter(*_EDITABLE)


def about(row: ScheduleRow, action: ChangeAction, fields: Fields) -> NewChange:
    return NewChange(action, row.actor, row.name, row.id, None, None, fields)


def of_creation(row: ScheduleRow) -> NewChange:
    given = zip(_USUAL.items(), _values(row), strict=True)
    return about(
        row, "created", {n: (None, value) for (n, usual), value in given if value != usual}
    )


def of_deletion(row: ScheduleRow) -> NewChange:
    fields = of_creation(row).fields
    return about(row, "deleted", {name: (value, None) for name, (_, value) in fields.items()})


def of_edit(old: ScheduleRow, new: ScheduleRow) -> NewChange | None:
    """`None` if only the schedule's progress differs."""
    pairs = zip(_EDITABLE, _editable_values(old), _editable_values(new), strict=True)
    fields = {name: (before, after) for name, before, after in pairs if before != after}
    if old.payload != new.payload:
        fields[ARGUMENTS] = (None, None)
    action: ChangeAction = "updated"
    if new.retired and not old.retired:
        action = "retired"
    elif "disabled_by" in fields:
        action = "disabled" if new.disabled_by else "enabled"
    return about(new, action, fields) if fields else None


def of_auto_disables(rows: Iterable[ScheduleRow], progress: Iterable[Progress]) -> list[NewChange]:
    """The error is left out, since a factory's may quote arguments."""
    strikes = {step.id: step.consecutive_failures for step in progress if step.disabled_by}
    return [
        about(
            row,
            "disabled",
            {"disabled_by": (None, "auto"), "consecutive_failures": (None, strikes[row.id])},
        )
        for row in (rows if strikes else ())
        if row.id in strikes
    ]
