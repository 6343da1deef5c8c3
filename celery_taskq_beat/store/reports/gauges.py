"""What the gauges read. Each query follows an index, and stops after `MOST` rows."""

from datetime import datetime
from typing import Any

from sqlalchemy import Executable, func, literal_column, select, union_all

from celery_taskq_beat.rules.owed import ON_TIME
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.outcomes import EXPECTS_SUCCESS
from celery_taskq_beat.store.pauses import not_paused
from celery_taskq_beat.store.tables import fires, once, schedules, tallies

MOST = 100_000


def consecutive_failures(link: Link) -> dict[str, int]:
    """For each actor that has strikes, the most on any one of its schedules."""
    return dict(link.execute(link.prepared(_failures)).all())


def _failures(_link: Link) -> Executable:
    strikes = schedules.c.consecutive_failures
    # A bound zero would not match the partial index.
    failing = select(schedules.c.actor, strikes).where(strikes > literal_column("0"))
    rows = _bounded(failing.where(~schedules.c.retired), strikes.desc())
    return select(rows.c.actor, func.max(rows.c.consecutive_failures)).group_by(rows.c.actor)


def disabled_schedules(link: Link) -> dict[tuple[str, str], int]:
    """Counts, by actor and by who disabled them."""
    return {(actor, by): count for actor, by, count in link.execute(link.prepared(_disabled))}


def _disabled(_link: Link) -> Executable:
    by = schedules.c.disabled_by
    disabled = select(schedules.c.actor, by).where(by.is_not(None), ~schedules.c.retired)
    rows = _bounded(disabled, by)
    return select(*rows.c, func.count()).group_by(*rows.c)


def overdue_successes(link: Link) -> dict[str, int]:
    return dict(link.execute(link.prepared(_overdue_successes)).all())


def _overdue_successes(_link: Link) -> Executable:
    since, its_own = tallies.c.overdue_since, tallies.c.schedule_id == schedules.c.id
    tallied = select(schedules.c.actor).join_from(tallies, schedules, its_own)
    rows = _bounded(tallied.where(since.is_not(None), EXPECTS_SUCCESS), since)
    return select(rows.c.actor, func.count()).group_by(rows.c.actor)


def backlog(link: Link) -> dict[str, tuple[int, float]]:
    """By actor: how much is due and not yet sent, and the seconds that the oldest has waited.

    A slot that waits for its schedule's previous fire is not counted. Nor is what a pause holds,
    until a minute after the pause.
    """
    found: list[tuple[str, int, datetime, datetime]] = list(link.execute(link.prepared(_backlog)))
    return {actor: (count, (now - oldest).total_seconds()) for actor, count, oldest, now in found}


def _backlog(link: Link) -> Executable:
    def due(table: Any, *conditions: Any) -> Any:
        query = select(table.c.actor, table.c.due_at).where(table.c.due_at <= link.clock())
        is_expected = not_paused(link, table.c.actor, within=ON_TIME)
        return _bounded(query.where(is_expected, *conditions), table.c.due_at)

    unsent = select(fires.c.actor, fires.c.created_at).where(fires.c.state == "unsent")
    parts = due(schedules, ~schedules.c.held), due(once), _bounded(unsent, fires.c.seen_at)
    rows = union_all(*map(select, parts)).subquery()
    totals = select(rows.c.actor, func.count(), func.min(rows.c.due_at), link.clock())
    return totals.group_by(rows.c.actor)


def _bounded(query: Any, order: Any) -> Any:
    """Ordered as its index is, or a planner might walk the whole table in order of actor."""
    return query.order_by(order).limit(MOST).subquery()
