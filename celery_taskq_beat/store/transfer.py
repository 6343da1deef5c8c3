"""What export and import need beyond the everyday queries."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime

from sqlalchemy import Executable, Insert, func, select

from celery_taskq_beat.model import Holder
from celery_taskq_beat.model.rows import Identity, OneOffRow, ScheduleRow
from celery_taskq_beat.store import one_offs, schedules, tables
from celery_taskq_beat.store.engine.bulk import CHUNK, insert_rows, update_rows
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.engine.queries import light_payload, rows_among, with_heavy_payloads
from celery_taskq_beat.store.keys import given_up
from celery_taskq_beat.store.tables import backfills, fingerprints, fires, keys, once

# An import takes a key with this prefix for each one-off, so that none is imported twice.
RECEIPT = "taskq-import:"


def replace_schedules(link: Link, changes: Sequence[tuple[ScheduleRow, ScheduleRow]]) -> None:
    """Gives each locked row all the fields of the row beside it, its count of runs included."""
    schedules.save(link, [new._replace(id=old.id) for old, new in changes])
    added_runs = [
        (old.id, new.run_count - old.run_count)
        for old, new in changes
        if new.run_count != old.run_count
    ]
    update_rows(link, tables.schedules, ("id", "run_count"), added_runs)


def latest_slots(link: Link, actors: Collection[str]) -> dict[Identity, datetime]:
    """The latest slot that history has for each schedule of these actors, deleted ones too."""
    return {
        (actor, name): slot for actor, name, slot in rows_among(link, _latest_slots, list(actors))
    }


def _latest_slots(link: Link) -> Executable:
    return (
        select(fires.c.actor, fires.c.name, func.max(fires.c.slot))
        .where(link.dialect.among(fires.c.actor, "keys"), fires.c.source == "schedule")
        .group_by(fires.c.actor, fires.c.name)
    )


def pending_one_offs(link: Link, run_keys: Sequence[str], *, lock: bool) -> dict[str, OneOffRow]:
    return {row.run_key: OneOffRow(*row) for row in rows_among(link, _pending, run_keys, lock)}


def _pending(link: Link, lock: bool) -> Executable:
    query = select(*one_offs.row_columns(once.c.payload)).where(
        link.dialect.among(once.c.run_key, "keys")
    )
    return query.with_for_update() if lock else query


def fired_one_offs(link: Link, run_keys: Sequence[str]) -> set[tuple[str, datetime]]:
    """The run key and `run_at` of the one-offs that have already fired."""
    return {(key, slot) for key, slot in rows_among(link, _fired, run_keys)}


def _fired(link: Link) -> Executable:
    return select(fires.c.run_key, fires.c.slot).where(link.dialect.among(fires.c.run_key, "keys"))


def one_offs_page(link: Link, after: OneOffRow | None) -> list[OneOffRow]:
    """In order of run key, which a move does not change, so each comes exactly once."""
    columns = one_offs.row_columns(light_payload(once))
    query = select(*columns).where(once.c.run_key > (after.run_key if after else ""))
    rows = link.execute(query.order_by(once.c.run_key).limit(CHUNK))
    return with_heavy_payloads(link, once, [OneOffRow(*row) for row in rows])


def keys_page(link: Link, after: tuple[str, Holder] | None) -> list[tuple[str, Holder]]:
    """Users' idempotency keys that are taken."""
    key = keys.c.idempotency_key
    query = select(keys).where(~given_up, func.substr(key, 1, len(RECEIPT)) != RECEIPT)
    query = query.where(key > after[0]) if after else query
    rows = link.execute(query.order_by(key).limit(CHUNK))
    return [(name, Holder(*holder)) for name, *holder in rows]


def put_keys(link: Link, holders: Mapping[str, Holder]) -> None:
    rows = sorted((key, *holder) for key, holder in holders.items())
    insert_rows(link, link.prepared(_put_key), ("idempotency_key", *Holder._fields), rows)


def _put_key(link: Link) -> Insert:
    return link.dialect.upsert(
        keys, ["idempotency_key"], lambda new: {name: new[name] for name in Holder._fields}
    )


def in_use_since(link: Link) -> datetime | None:
    """When a beat first ran on this store."""
    return link.execute(select(func.min(fingerprints.c.first_seen_at))).scalar()


def count_unfinished(link: Link) -> tuple[int, int]:
    """The fires that are unsent, and the backfills that are pending."""
    unsent = select(func.count()).where(fires.c.state == "unsent")
    ranges = select(func.count()).select_from(backfills)
    return link.execute(unsent).scalar_one(), link.execute(ranges).scalar_one()
