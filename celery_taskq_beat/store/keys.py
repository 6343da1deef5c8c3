"""Idempotency keys. A key is free again once its fire has failed or is lost."""

from collections.abc import Sequence

from sqlalchemy import Executable, Insert, exists, select

from celery_taskq_beat.model import RESENDABLE, Holder, NewFire
from celery_taskq_beat.store.engine.bulk import chunks, insert_rows
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.engine.queries import rows_among
from celery_taskq_beat.store.tables import fires, keys

given_up = exists().where(fires.c.id == keys.c.fire_id, fires.c.state.in_(RESENDABLE))


def holders(link: Link, wanted: Sequence[str]) -> dict[str, Holder]:
    return {key: Holder(*holder) for key, *holder in rows_among(link, _holders, wanted, False)}


def take(link: Link, candidates: Sequence[NewFire]) -> dict[str, Holder]:
    """Gives each free key to its first candidate, and tells who holds each key now."""
    first = {fire.idempotency_key: fire for fire in reversed(candidates) if fire.idempotency_key}
    wanted = sorted(first)
    if not wanted:
        return {}
    freed = rows_among(link, _holders, wanted, True)
    release(link, [(row.idempotency_key, row.fire_id) for row in freed])
    rows = [(key, first[key].id, first[key].task_id) for key in wanted]
    insert_rows(link, link.prepared(_insert), ("idempotency_key", "fire_id", "task_id"), rows)
    return {key: Holder(*holder) for key, *holder in rows_among(link, _holders, wanted, None)}


def release(link: Link, held: Sequence[tuple[str, str]]) -> None:
    """Frees each key if the fire named beside it still has it."""
    for part in chunks(held):
        names, fire_ids = zip(*part, strict=True)
        gone = keys.c.idempotency_key.in_(names) & keys.c.fire_id.in_(fire_ids)
        link.execute(keys.delete().where(gone))


def _holders(link: Link, is_given_up: bool | None) -> Executable:
    query = select(keys.c.idempotency_key, *keys.c[Holder._fields])
    query = query.where(link.dialect.among(keys.c.idempotency_key, "keys"))
    return query if is_given_up is None else query.where(given_up if is_given_up else ~given_up)


def _insert(link: Link) -> Insert:
    return link.dialect.upsert(keys, ["idempotency_key"])
