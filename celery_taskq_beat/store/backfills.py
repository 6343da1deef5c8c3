"""Ranges of past slots that are still to fire."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import exists, or_, select, true

from celery_taskq_beat.store.engine.bulk import insert_rows
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.engine.queries import delete_among
from celery_taskq_beat.store.tables import backfills, schedules

_INSERT = backfills.insert()


class PendingBackfill(NamedTuple):
    id: int
    next_slot: datetime
    last_slot: datetime


def add(link: Link, schedule_id: int, first: datetime, last: datetime, is_disabled: bool) -> int:
    row = {
        "schedule_id": schedule_id,
        "next_slot": first,
        "last_slot": last,
        "despite_disable": is_disabled,
    }
    insert = _INSERT.values(version=1, due_at=link.clock(), held=False, attempts=0, **row)
    key = link.execute(insert).inserted_primary_key
    assert key is not None
    return int(key[0])


def add_start_fires(link: Link) -> int:
    """Gives each running `run_at_start` schedule a range of one instant, unless one still waits."""
    now, own = link.now(), schedules.c
    waits = exists().where(
        backfills.c.schedule_id == own.id, backfills.c.backfill_source == "start"
    )
    has_begun = or_(own.start_at.is_(None), own.start_at <= now)
    query = select(own.id).where(own.run_at_start == true(), own.due_at.is_not(None), has_begun)
    ids = link.execute(query.where(~waits)).all()
    insert_rows(
        link, _INSERT, ("schedule_id",), ids, backfill_source="start", version=1, attempts=0,
        next_slot=now, last_slot=now, due_at=now, held=False, despite_disable=False,
    )  # fmt: skip
    return len(ids)


def pending(link: Link, schedule_id: int) -> list[PendingBackfill]:
    query = select(*backfills.c[PendingBackfill._fields]).order_by(backfills.c.id)
    rows = link.execute(query.where(backfills.c.schedule_id == schedule_id))
    return [PendingBackfill(*row) for row in rows]


def cancel(link: Link, schedule_ids: Sequence[int]) -> int:
    return delete_among(link, backfills.c.schedule_id, schedule_ids)
