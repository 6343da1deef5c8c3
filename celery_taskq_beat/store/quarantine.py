"""Sets aside due rows that hold an instant which the driver cannot load, such as 'infinity'.

Only raw SQL puts one there, and it would fail the read of every row beside it. The driver fails
while fetching, without saying on which row, and no SQL condition matches just the values
that each driver refuses. So the rows are found by bisection: among 10,000 due rows that takes
about 30 statements, where trying each row would hold up the tick for 10,000.
"""

import logging
from datetime import datetime
from typing import Any

from sqlalchemy import String, Table, cast, select
from sqlalchemy.exc import DataError

from celery_taskq_beat.model.changes import BEAT, NewChange
from celery_taskq_beat.store import changes as audit_trail
from celery_taskq_beat.store.columns import Instant
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.tables import once, schedules

logger = logging.getLogger(__name__)

LOADING_ERRORS = (DataError, ValueError, TypeError, AttributeError)


def set_aside_unreadable(link: Link, table: Table, now: datetime) -> bool:
    """Stops each such row and notes the value in its error. Tells whether there was one."""
    instants = [column for column in table.c if isinstance(column.type, Instant)]
    due = select(table.c.id).where(table.c.due_at <= now).order_by(table.c.id)
    bad_ids = _unreadable(link, table, instants, list(link.execute(due).scalars()))
    for row_id in bad_ids:
        chosen = table.c.id == row_id
        bad = [column for column in instants if _unreadable(link, table, [column], [row_id])]
        texts = link.execute(select(*(cast(column, String) for column in bad)).where(chosen)).one()
        held = ", ".join(f"{column.name}={text!r}" for column, text in zip(bad, texts, strict=True))
        error = f"It held {held[:500]}, which is no instant. Set it anew."
        changes: dict[str, Any] = {column.name: None if column.nullable else now for column in bad}
        if table is schedules:
            changes |= {"last_fire_error": error, "disabled_by": "operator", "disabled_note": error}
        elif table is once:
            changes["error"] = error
        changes |= {"due_at": None, "version": table.c.version + 1}
        link.execute(table.update().where(chosen).values(changes))
        if table is schedules:
            _record_stop(link, row_id, error)
        logger.error("Row %d of %s is stopped. %s", row_id, table.name, error)
    return bool(bad_ids)


def _record_stop(link: Link, schedule_id: int, note: str) -> None:
    query = select(*schedules.c["actor", "name"]).where(schedules.c.id == schedule_id)
    fields = {"disabled_by": (None, "operator"), "disabled_note": (None, note)}
    for actor, name in link.execute(query).all():
        stop = NewChange("disabled", actor, name, schedule_id, fields=fields)
        audit_trail.record(link, [stop], author=BEAT)


def _unreadable(link: Link, table: Table, columns: list[Any], ids: list[int]) -> list[int]:
    """Halves the range of `ids`, which are in order, until it has the rows that fail."""
    if not ids:
        return []
    try:
        link.execute(select(*columns).where(table.c.id.between(ids[0], ids[-1]))).all()
    except LOADING_ERRORS:
        if len(ids) == 1:
            return ids
        halves = ids[: len(ids) // 2], ids[len(ids) // 2 :]
        return [bad for half in halves for bad in _unreadable(link, table, columns, half)]
    return []
