"""What was admitted while a fire had stopped blocking others."""

from datetime import timedelta

from sqlalchemy import select

from celery_taskq_beat.model import FireState, Overlap
from celery_taskq_beat.store.bulk import chunks
from celery_taskq_beat.store.link import Link
from celery_taskq_beat.store.load import blocking, blocking_its_schedule, by_schedule
from celery_taskq_beat.store.tables import fires, keys, schedules
from celery_taskq_beat.store.transitions import is_in


def lock_schedule(link: Link, schedule_id: int | None) -> Overlap:
    """Takes the lock under which the schedule's fires are admitted, and gives its policy."""
    if schedule_id is None:
        return "allow"
    query = select(schedules.c.overlap).where(schedules.c.id == schedule_id).with_for_update()
    return link.execute(query).scalar() or "buffer_all"  # Deleted: the strictest that drops none.


def has_started(
    link: Link, fire_id: str, schedule_id: int | None, actor: str | None, timeout: timedelta
) -> bool:
    """Whether another fire of that schedule or that actor has started and is unfinished.

    Those that have not started become late too, so that they ask again when they turn up.
    """
    others, changed = select(fires.c.id).where(fires.c.id != fire_id), fires.update()
    queries = [others.where(fires.c.actor == actor, blocking(link, timeout))] if actor else []
    if schedule_id is not None:
        of_schedule = fires.c.schedule_id == schedule_id, blocking_its_schedule(link, timeout)
        queries.append(by_schedule(others).where(*of_schedule))
    is_unstarted = is_in(fires, FireState.UNSENT, FireState.SENT)
    # Late fires start only under admission's locks, so they need not wait for each other.
    is_ahead = is_in(fires, FireState.RUNNING) | (~is_unstarted & ~fires.c.late)
    for query in queries:
        for chunk in chunks(link.execute(query.where(is_unstarted, ~fires.c.late)).scalars().all()):
            link.execute(changed.where(fires.c.id.in_(chunk), is_unstarted).values(late=True))
    return any(link.execute(query.where(is_ahead).limit(1)).first() for query in queries)


def for_key(link: Link, fire_id: str, idempotency_key: str | None) -> bool:
    if idempotency_key is None:
        return False
    query = select(keys.c.fire_id).where(keys.c.idempotency_key == idempotency_key)
    return link.execute(query.with_for_update()).scalar() not in (None, fire_id)
