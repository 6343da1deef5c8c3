"""The leases of running fires and members."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Executable, Table, exists, or_, select

from celery_taskq_beat.model import RUN_LEASE
from celery_taskq_beat.rules.attempts import Attempt
from celery_taskq_beat.rules.life_cycle import Transition
from celery_taskq_beat.store.bulk import chunks
from celery_taskq_beat.store.link import Link
from celery_taskq_beat.store.queries import change_among, delete_among
from celery_taskq_beat.store.run_tables import members
from celery_taskq_beat.store.tables import fires
from celery_taskq_beat.store.transitions import move

LOST = "Its worker stopped reporting."


def renew(link: Link, attempts: Sequence[Attempt]) -> None:
    """Extends the leases, also of runs wrongly taken for lost.

    A row that someone has locked is left for the next round, or it would hold up all the others.
    """
    for table in (fires, members):
        for chunk in chunks([each for each in attempts if table_of(each) is table]):
            keys, tokens = [each.fire_id for each in chunk], [each.token for each in chunk]
            free = link.execute(link.prepared(_unlocked, table), {"keys": keys, "tokens": tokens})
            if rows := free.all():
                bound = {"keys": [row[0] for row in rows], "tokens": [row[1] for row in rows]}
                link.execute(link.prepared(_renew, table), bound)


def mark_lost(link: Link) -> int:
    """Marks the runs whose lease has lapsed. Returns how many fires that made lost."""
    # Rows are found first and changed by key, which keeps clear of workers' locks on MySQL.
    canvases = link.execute(link.prepared(_with_lapsed_members)).scalars().all()
    change_among(link, _lose, canvases, members)
    abandoned = link.execute(link.prepared(_abandoned)).scalars().all()
    lost = change_among(link, _lose, abandoned, fires)
    change_among(link, _release_stalled, abandoned)
    return lost


def delete_members(link: Link, fire_ids: Sequence[str]) -> None:
    delete_among(link, members.c.fire_id, fire_ids)


def table_of(attempt: Attempt) -> Table:
    return members if attempt.member else fires


def fire_id_in(table: Table) -> ColumnElement[Any]:
    return table.c.fire_id if table is members else table.c.id


def is_open(table: Table) -> ColumnElement[bool]:
    """The row's latest attempt has told of no end."""
    return or_(table.c.state == "running", table.c.state == "lost", table.c.late)


def _chosen(link: Link, table: Table) -> ColumnElement[bool]:
    return link.dialect.among(fire_id_in(table), "keys")


def _held(link: Link, table: Table) -> ColumnElement[bool]:
    return _chosen(link, table) & link.dialect.among(table.c.attempt, "tokens")


def _unlocked(link: Link, table: Table) -> Executable:
    query = select(fire_id_in(table), table.c.attempt).where(_held(link, table))
    return query.with_for_update(skip_locked=True)


def _renew(link: Link, table: Table) -> Executable:
    held = _held(link, table) & is_open(table)
    if table is fires:
        held &= fires.c.ends_reached.is_(None)
    return (
        move(table, Transition.RENEW)
        .where(held)
        .values(seen_at=link.clock(), finished_at=None, error=None)
    )


def _has_lapsed(link: Link, table: Table) -> ColumnElement[bool]:
    return (table.c.state == "running") & (table.c.seen_at < link.clock(-RUN_LEASE))


def _has_member(state: str) -> ColumnElement[bool]:
    return exists().where(members.c.fire_id == fires.c.id, members.c.state == state)


def _is_lost(link: Link, table: Table) -> ColumnElement[bool]:
    if table is members:
        return _has_lapsed(link, members)
    is_task = fires.c.ends_reached.is_(None)
    is_broken = (fires.c.state == "running") & _has_member("lost") & ~_has_member("running")
    return (is_task & _has_lapsed(link, fires)) | (~is_task & is_broken)


def _is_stalled(link: Link) -> ColumnElement[bool]:
    return fires.c.ends_reached.is_not(None) & _has_lapsed(link, fires) & ~_has_member("running")


def _with_lapsed_members(link: Link) -> Executable:
    return select(members.c.fire_id).where(_has_lapsed(link, members)).distinct()


def _abandoned(link: Link) -> Executable:
    is_abandoned = _is_lost(link, fires) | _is_stalled(link)
    return select(fires.c.id).where(fires.c.state == "running", is_abandoned)


def _lose(link: Link, table: Table) -> Executable:
    return (
        move(table, Transition.LOSE)
        .where(_chosen(link, table), _is_lost(link, table))
        .values(seen_at=link.clock(), finished_at=link.clock(), error=LOST, late=True)
    )


def _release_stalled(link: Link) -> Executable:
    """A canvas whose next task is overdue stops blocking, like a retry that is overdue."""
    return (
        move(fires, Transition.STALL)
        .where(_chosen(link, fires), _is_stalled(link))
        .values(seen_at=fires.c.created_at)
    )
