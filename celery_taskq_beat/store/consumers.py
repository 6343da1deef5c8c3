"""The guarded workers: which queues each serves, and which fires it holds unstarted."""

from collections.abc import Collection
from datetime import datetime, timedelta

from sqlalchemy import Executable, bindparam, select

from celery_taskq_beat.rules.healing import Consumer
from celery_taskq_beat.store.engine.bulk import chunks
from celery_taskq_beat.store.engine.dialects import by_index
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.engine.queries import rows_among
from celery_taskq_beat.store.tables import consumers, fires

_KEPT = timedelta(days=1)


def report(link: Link, consumer: Consumer) -> None:
    link.execute(link.prepared(_report), consumer._asdict())


def _report(link: Link) -> Executable:
    changing = ("queues", "started_at", "seen_at", "accounted_at", "ending")
    return link.dialect.upsert(consumers, ["id"], lambda new: {n: new[n] for n in changing})


def known(link: Link) -> list[Consumer]:
    return [Consumer(*row) for row in link.execute(select(*consumers.c[Consumer._fields]))]


def forget_old(link: Link, now: datetime) -> None:
    link.execute(consumers.delete().where(consumers.c.seen_at < now - _KEPT))


def note_held(
    link: Link, consumer_id: str, held: Collection[str], let_go: Collection[str]
) -> set[str]:
    """Returns the fires that it has dealt with. Waiting for a locked one would hold up claims."""
    free = {row.id for row in rows_among(link, _unlocked, sorted({*held, *let_go}))}
    for fire_ids, is_held in ((held, True), (let_go, False)):
        for part in chunks(sorted(free.intersection(fire_ids))):
            link.execute(link.prepared(_note, is_held), {"keys": part, "me": consumer_id})
    return free


def _unlocked(link: Link) -> Executable:
    chosen = by_index(select(fires.c.id), fires).where(link.dialect.among(fires.c.id, "keys"))
    return chosen.with_for_update(skip_locked=True)


def _note(link: Link, is_held: bool) -> Executable:
    chosen = link.dialect.among(fires.c.id, "keys") & fires.c.finished_at.is_(None)
    update = by_index(fires.update(), fires).where(chosen)
    if is_held:
        return update.values(held_by=bindparam("me"))
    return update.where(fires.c.held_by == bindparam("me")).values(held_by=None)
