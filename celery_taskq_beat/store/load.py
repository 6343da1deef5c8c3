"""The unfinished fires that admission counts."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy import ColumnElement, Executable, and_, func, or_, select

from celery_taskq_beat.model import RESENDABLE, UNFINISHED, Holder, Source
from celery_taskq_beat.store.dialects import Statement, by_index
from celery_taskq_beat.store.link import Link
from celery_taskq_beat.store.queries import rows_among
from celery_taskq_beat.store.tables import fires, schedules

# Spelled so that no planner prefers the index on state, whose statistics always lag.
unindexed_state = func.coalesce(fires.c.state, "")


def blocking(link: Link, pending_timeout: timedelta) -> ColumnElement[bool]:
    """Unfinished, and not so long in the broker that it is taken to be gone."""
    return and_(fires.c.state.in_(UNFINISHED), _is_expected(link, pending_timeout))


def blocking_its_schedule(link: Link, pending_timeout: timedelta) -> ColumnElement[bool]:
    """The same, for queries that go by schedule."""
    is_unfinished = and_(fires.c.finished_at.is_(None), unindexed_state.in_(UNFINISHED))
    return and_(is_unfinished, _is_expected(link, pending_timeout))


def has_blocking_fire(link: Link, pending_timeout: timedelta) -> ColumnElement[bool]:
    """A condition on schedules."""
    its_own = select(fires.c.schedule_id).where(fires.c.schedule_id == schedules.c.id)
    return by_schedule(its_own.where(blocking_its_schedule(link, pending_timeout))).exists()


def by_schedule(statement: Statement) -> Statement:
    return by_index(statement, fires, "taskq_fires_overlap")


def _is_expected(link: Link, pending_timeout: timedelta) -> ColumnElement[bool]:
    in_hand = unindexed_state.in_(("unsent", "running"))
    return or_(in_hand, fires.c.seen_at > link.clock(-pending_timeout))


def of_actors(
    link: Link, actors: Sequence[str], pending_timeout: timedelta
) -> list[tuple[str, str, int]]:
    """How many blocking fires each actor has in each state."""
    return rows_among(link, _of_actors, actors, pending_timeout)


def _of_actors(link: Link, pending_timeout: timedelta) -> Executable:
    return (
        select(fires.c.actor, fires.c.state, func.count())
        .where(link.dialect.among(fires.c.actor, "keys"), blocking(link, pending_timeout))
        .group_by(fires.c.actor, fires.c.state)
    )


def of_schedules(
    link: Link, schedule_ids: Sequence[int], pending_timeout: timedelta
) -> dict[int, set[Source]]:
    """The sources of each schedule's blocking fires."""
    sources = defaultdict(set)
    for schedule_id, source in rows_among(link, _of_schedules, schedule_ids, pending_timeout):
        sources[schedule_id].add(source)
    return sources


def _of_schedules(link: Link, pending_timeout: timedelta) -> Executable:
    return by_schedule(select(fires.c.schedule_id, fires.c.source)).where(
        link.dialect.among(fires.c.schedule_id, "keys"),
        blocking_its_schedule(link, pending_timeout),
    )


def identity_holders(link: Link, identity_keys: Sequence[str]) -> dict[tuple[str, str], Holder]:
    """The latest fire that `unique_for` still protects, by actor and identity key."""
    rows = rows_among(link, _identity_holders, identity_keys)
    return {(actor, key): Holder(*holder) for actor, key, *holder in rows}


def _identity_holders(link: Link) -> Executable:
    return (
        select(fires.c.actor, fires.c.identity_key, fires.c.id, fires.c.task_id)
        .where(link.dialect.among(fires.c.identity_key, "keys"))
        .where(fires.c.unique_until > link.clock(), fires.c.state.not_in(RESENDABLE))
        .order_by(fires.c.unique_until)
    )
