"""Rewrites stored payloads, for a change of encryption key."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sqlalchemy import Table, select

from celery_taskq_beat.store.engine.bulk import update_rows
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.engine.queries import light_payload, with_heavy_payloads
from celery_taskq_beat.store.fires import read_first_sends
from celery_taskq_beat.store.tables import fires, once, schedules

# Fires come last: a claim copies its payload there from the other two.
TABLES = (schedules, once, fires)


class _Stored(NamedTuple):
    id: Any
    payload: bytes | None


def rewrite_page(
    link: Link, table: Table, after: Any, rewrite: Callable[[bytes], bytes | None]
) -> Any:
    """Rewrites the payloads after the id `after`. Gives the last id seen, or `None` at the end."""
    query = select(table.c.id, light_payload(table)).where(table.c.payload.is_not(None))
    query = query if after is None else query.where(table.c.id > after)
    found = link.execute(query.order_by(table.c.id).limit(200).with_for_update())
    rows = with_heavy_payloads(link, table, [_Stored(*row) for row in found])
    changed = [(row.id, new) for row in rows if row.payload and (new := rewrite(row.payload))]
    if "version" in table.c:  # A claim that read the old payload must lose.
        update_rows(link, table, ("id", "payload", "version"), [(*row, 1) for row in changed])
    else:
        update_rows(link, table, ("id", "payload"), changed)
    if table is fires:
        _rewrite_first_sends(link, [row.id for row in rows], rewrite)
    return rows[-1].id if rows else None


def _rewrite_first_sends(
    link: Link, fire_ids: list[str], rewrite: Callable[[bytes], bytes | None]
) -> None:
    stored = read_first_sends(link, fire_ids)
    changed = [(key, new) for key, old in stored.items() if old and (new := rewrite(old))]
    update_rows(link, fires, ("id", "first_send"), changed)
