"""Admission's lock for each actor, and operators' caps."""

from collections.abc import Collection

from sqlalchemy import Executable, select

from celery_taskq_beat.model.changes import NewChange
from celery_taskq_beat.store import changes
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.engine.queries import rows_among
from celery_taskq_beat.store.tables import actors


def caps(link: Link, names: Collection[str]) -> dict[str, int | None]:
    """The operator's cap, if any, of those actors that have a row."""
    return dict(rows_among(link, _read, list(names), False, False))


def all_caps(link: Link) -> dict[str, int]:
    query = select(actors).where(actors.c.max_pending.is_not(None)).order_by(actors.c.actor)
    return {row.actor: row.max_pending for row in link.execute(query)}


def lock(link: Link, names: Collection[str], *, wait: bool = True) -> dict[str, int | None]:
    """Locks the actors in a fixed order and gives their caps.

    Without `wait`, an actor that someone else has locked is left out.
    """
    ordered = sorted(names)
    locked = dict(rows_among(link, _read, ordered, True, not wait))
    if len(locked) < len(ordered):
        add_missing(link, ordered)
        locked = dict(rows_among(link, _read, ordered, True, not wait))
    return locked


def add_missing(link: Link, names: Collection[str]) -> None:
    if missing := sorted(set(names) - set(caps(link, names))):
        link.execute(link.dialect.upsert(actors, ["actor"]), [{"actor": name} for name in missing])


def _read(link: Link, lock: bool, skip_locked: bool) -> Executable:
    query = select(actors).where(link.dialect.among(actors.c.actor, "keys"))
    return (
        query.order_by(actors.c.actor).with_for_update(skip_locked=skip_locked) if lock else query
    )


def set_cap(link: Link, actor: str, cap: int | None) -> None:
    if (before := lock(link, [actor])[actor]) != cap:
        link.execute(actors.update().where(actors.c.actor == actor).values(max_pending=cap))
        changes.record(link, [NewChange("capped", actor, fields={"max_pending": (before, cap)})])
