"""Ranges of past slots that are still to fire."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import select

from celery_taskq_beat.store.link import Link
from celery_taskq_beat.store.queries import delete_among
from celery_taskq_beat.store.tables import backfills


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
    insert = backfills.insert().values(
        version=1, due_at=link.clock(), held=False, attempts=0, **row
    )
    key = link.execute(insert).inserted_primary_key
    assert key is not None
    return int(key[0])


def pending(link: Link, schedule_id: int) -> list[PendingBackfill]:
    query = select(*backfills.c[PendingBackfill._fields]).order_by(backfills.c.id)
    rows = link.execute(query.where(backfills.c.schedule_id == schedule_id))
    return [PendingBackfill(*row) for row in rows]


def cancel(link: Link, schedule_ids: Sequence[int]) -> int:
    return delete_among(link, backfills.c.schedule_id, schedule_ids)
