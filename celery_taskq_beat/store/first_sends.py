"""The `first_send` column of fires. `publisher.first_sends` says what it is for."""

from collections.abc import Sequence

from sqlalchemy import Executable, bindparam, select

from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.engine.queries import rows_among
from celery_taskq_beat.store.tables import fires


def read(link: Link, fire_ids: Sequence[str]) -> dict[str, bytes]:
    return dict(rows_among(link, _read, fire_ids))


def _read(link: Link) -> Executable:
    chosen = link.dialect.among(fires.c.id, "keys")
    return select(fires.c.id, fires.c.first_send).where(chosen, fires.c.first_send.is_not(None))


def write(link: Link, rows: Sequence[tuple[str, int, bytes | None]]) -> None:
    """Each row is a fire's id, the writer's copy and the value. An overtaken writer loses."""
    if rows:
        named = [{"fire": fire, "own": copy, "value": value} for fire, copy, value in sorted(rows)]
        link.execute(link.prepared(_write), named)


def _write(link: Link) -> Executable:
    is_own = (fires.c.id == bindparam("fire")) & (fires.c.copy == bindparam("own"))
    return fires.update().where(is_own).values(first_send=bindparam("value"))
