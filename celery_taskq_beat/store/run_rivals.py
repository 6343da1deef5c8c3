"""What was admitted while a fire had stopped blocking others."""

from datetime import timedelta

from sqlalchemy import ColumnElement, select

from celery_taskq_beat.model import Overlap
from celery_taskq_beat.store.link import Link
from celery_taskq_beat.store.load import blocking, blocking_its_schedule
from celery_taskq_beat.store.tables import fires, keys, schedules


def lock_schedule(link: Link, schedule_id: int | None) -> Overlap:
    """Takes the lock under which the schedule's fires are admitted, and gives its policy."""
    if schedule_id is None:
        return "allow"
    query = select(schedules.c.overlap).where(schedules.c.id == schedule_id).with_for_update()
    return link.execute(query).scalar() or "buffer_all"  # Deleted: the strictest that drops none.


def in_schedule(link: Link, fire_id: str, schedule_id: int | None, timeout: timedelta) -> bool:
    return _has_rival(
        link, fire_id, (fires.c.schedule_id == schedule_id) & blocking_its_schedule(link, timeout)
    )


def in_actor(link: Link, fire_id: str, actor: str, timeout: timedelta) -> bool:
    return _has_rival(link, fire_id, (fires.c.actor == actor) & blocking(link, timeout))


def for_key(link: Link, fire_id: str, idempotency_key: str | None) -> bool:
    if idempotency_key is None:
        return False
    query = select(keys.c.fire_id).where(keys.c.idempotency_key == idempotency_key)
    return link.execute(query.with_for_update()).scalar() not in (None, fire_id)


def _has_rival(link: Link, fire_id: str, among: ColumnElement[bool]) -> bool:
    # Other late fires start only under the same locks, so they need not wait for each other.
    is_ahead = ~fires.c.late | (fires.c.state == "running")
    query = select(fires.c.id).where(among, is_ahead)
    return link.execute(query.where(fires.c.id != fire_id).limit(1)).first() is not None
