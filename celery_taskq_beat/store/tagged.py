"""Finds schedules by tag, for changing many at once."""

from sqlalchemy import select

from celery_taskq_beat.rows import Identity
from celery_taskq_beat.store.link import Link
from celery_taskq_beat.store.queries import has_tag
from celery_taskq_beat.store.tables import schedules


def identities(link: Link, tag: str, actor: str | None) -> list[Identity]:
    query = select(schedules.c.actor, schedules.c.name).where(has_tag(schedules, tag))
    query = query if actor is None else query.where(schedules.c.actor == actor)
    return sorted((row.actor, row.name) for row in link.execute(query))
