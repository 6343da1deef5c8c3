"""Bounded reads for the admin pages: recent outcomes, failures, and what is coming."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import zip_longest
from typing import Any, NamedTuple

from sqlalchemy import Executable, Table, bindparam, func, literal_column, or_, select, union_all

from celery_taskq_beat.model import RESENDABLE, UNSUCCESSFUL, Fire
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.history import FIRE_COLUMNS, FireFilter, branches
from celery_taskq_beat.store.tables import fires, once, schedules, skips

_ERROR_START = 200
_SIZE_STEP = 5  # Statements are built for a multiple of this many schedules, so few are kept.


class SlotResult(NamedTuple):
    schedule_id: int
    at: datetime  # when it was decided
    result: str  # a fire's state, or the reason for a skip
    was_fired: bool


def recent_outcomes(link: Link, schedule_ids: Sequence[int], each: int) -> list[SlotResult]:
    """The latest `each` fires and `each` skips of every schedule, oldest first within a kind."""
    if not schedule_ids:
        return []
    size = len(schedule_ids) + -len(schedule_ids) % _SIZE_STEP
    bound = {f"id{n}": id_ for n, id_ in zip_longest(range(size), schedule_ids, fillvalue=0)}
    outcomes = []
    for table, result in ((fires, "state"), (skips, "reason")):
        rows = link.execute(link.prepared(_recent, table, result, size, each), bound).all()
        outcomes += [
            SlotResult(schedule_id=schedule_id, at=at, result=word, was_fired=table is fires)
            for _id, schedule_id, at, word in sorted(rows)
        ]
    return outcomes


def _recent(_link: Link, table: Table, result: str, size: int, each: int) -> Executable:
    latest = (
        select(*table.c["id", "schedule_id", "created_at", result])
        .order_by(table.c.schedule_id.desc(), table.c.id.desc())
        .limit(literal_column(str(each)))
    )
    parts = (latest.where(table.c.schedule_id == bindparam(f"id{n}")) for n in range(size))
    return union_all(*(part.subquery().select() for part in parts))


def latest_failures(link: Link, within: timedelta, limit: int) -> list[Fire]:
    rows = link.execute(link.prepared(_latest_failures, within, limit)).all()
    return [Fire(*row[:-1]) for row in sorted(rows, key=lambda row: row[-1], reverse=True)[:limit]]


def _latest_failures(link: Link, within: timedelta, limit: int) -> Executable:
    latest = select(*FIRE_COLUMNS, fires.c.seen_at).order_by(fires.c.seen_at.desc()).limit(limit)
    latest = latest.where(fires.c.seen_at > link.clock(-within))
    parts = (latest.where(fires.c.state == state) for state in UNSUCCESSFUL)
    return union_all(*(part.subquery().select() for part in parts))


def errors_of(link: Link, wanted: FireFilter, limit: int) -> list[tuple[str, str, datetime]]:
    """The actor, the error's start and the time, of the matching fires that ended last."""
    error = func.substr(func.coalesce(fires.c.error, ""), 1, _ERROR_START)
    query = select(fires.c.actor, error, fires.c.seen_at).where(or_(*branches(link, wanted)))
    query = query if wanted.state else query.where(fires.c.state.in_(RESENDABLE))
    rows = link.execute(query.order_by(fires.c.seen_at.desc()).limit(limit))
    return [(actor, error, at) for actor, error, at in rows]


def queues_of(link: Link, listed: Sequence[Fire]) -> dict[str, str]:
    """By id, where those that wait for a worker were sent, as far as that is on record."""
    ids = [fire.id for fire in listed if fire.state == "sent"]
    query = select(fires.c.id, fires.c.route).where(fires.c.id.in_(ids))
    rows = link.execute(query).all() if ids else ()
    return {id_: route.replace("\n", ", ") for id_, route in rows if route}


def resent_from(link: Link, fire: Fire) -> str | None:
    """`resent_as` has no index, but the two fires share their actor, schedule and run key."""
    shared = {"actor": fire.actor, "schedule_id": fire.schedule_id, "run_key": fire.run_key}
    query = select(fires.c.id).where(fires.c.resent_as == fire.id, fires.c.state.in_(RESENDABLE))
    query = query.where(*(fires.c[name] == value for name, value in shared.items() if value))
    return link.execute(query.limit(1)).scalar()


def schedules_due_before(link: Link, end: datetime, limit: int) -> list[int]:
    """Their ids, soonest first."""
    query = select(schedules.c.id).where(schedules.c.due_at < end)
    return list(
        link.execute(query.order_by(schedules.c.due_at, schedules.c.id).limit(limit)).scalars()
    )


def schedules_between(link: Link, edges: Sequence[datetime], most: int) -> list[int]:
    """How many are next due between each edge and the next, counting no further than `most`."""
    return _count_between(link, schedules, "due_at", edges, most)


def one_offs_between(link: Link, edges: Sequence[datetime], most: int) -> list[int]:
    """How many are to run between each edge and the next, counting no further than `most`."""
    return _count_between(link, once, "run_at", edges, most)


def _count_between(
    link: Link, table: Table, column: str, edges: Sequence[datetime], most: int
) -> list[int]:
    statement = link.prepared(_counts, table, column, len(edges) - 1, most)
    return list(link.execute(statement, {f"edge{n}": at for n, at in enumerate(edges)}).one())


def _counts(_link: Link, table: Table, column: str, spans: int, most: int) -> Executable:
    def count(n: int) -> Any:
        at = table.c[column]
        within = select(at).where(at >= bindparam(f"edge{n}"), at < bindparam(f"edge{n + 1}"))
        counted = within.order_by(at).limit(literal_column(str(most))).subquery()
        return select(func.count()).select_from(counted).scalar_subquery()

    return select(*map(count, range(spans)))
