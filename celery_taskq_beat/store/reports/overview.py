"""Bounded reads for the admin pages: recent outcomes, failures, and samples of what is coming."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import zip_longest
from typing import Any, NamedTuple

from sqlalchemy import Executable, Table, bindparam, func, literal_column, select, union_all

from celery_taskq_beat.model import UNSUCCESSFUL, Fire
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.engine.queries import rows_among
from celery_taskq_beat.store.history import FIRE_COLUMNS
from celery_taskq_beat.store.tables import fires, once, schedules, skips

_SIZE_STEP = 5  # Statements are built for a multiple of this many schedules, so few are kept.


class Outcome(NamedTuple):
    schedule_id: int
    at: datetime  # when it was decided
    result: str  # a fire's state, or the reason for a skip
    was_fired: bool


def recent_outcomes(link: Link, schedule_ids: Sequence[int], each: int) -> list[Outcome]:
    """The latest `each` fires and `each` skips of every schedule, oldest first within a kind."""
    if not schedule_ids:
        return []
    size = len(schedule_ids) + -len(schedule_ids) % _SIZE_STEP
    bound = {f"id{n}": id_ for n, id_ in zip_longest(range(size), schedule_ids, fillvalue=0)}
    outcomes = []
    for table, result in ((fires, "state"), (skips, "reason")):
        rows = link.execute(link.prepared(_recent, table, result, size, each), bound).all()
        outcomes += [Outcome(row[1], row[2], row[3], table is fires) for row in sorted(rows)]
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


def schedules_due_before(link: Link, end: datetime, limit: int) -> list[int]:
    """Their ids, soonest first."""
    query = select(schedules.c.id).where(schedules.c.due_at < end)
    return list(
        link.execute(query.order_by(schedules.c.due_at, schedules.c.id).limit(limit)).scalars()
    )


def schedule_ids(link: Link) -> range:
    return _ids(link, schedules)


def one_off_ids(link: Link) -> range:
    return _ids(link, once)


def _ids(link: Link, table: Table) -> range:
    """From the lowest id to the highest. Not all of them are in use."""
    ends = (select(end(table.c.id)).scalar_subquery() for end in (func.min, func.max))
    low, high = link.execute(select(*ends)).one()
    return range(0) if low is None else range(low, high + 1)


def one_off_times(link: Link, ids: Sequence[int]) -> list[datetime]:
    return [row[0] for row in rows_among(link, _one_off_times, ids)]


def _one_off_times(link: Link) -> Executable:
    return select(once.c.run_at).where(link.dialect.among(once.c.id, "keys"))


def one_offs_between(link: Link, edges: Sequence[datetime], most: int) -> list[int]:
    """How many are due between each edge and the next, counting no further than `most`."""
    statement = link.prepared(_one_offs_between, len(edges) - 1, most)
    return list(link.execute(statement, {f"edge{n}": at for n, at in enumerate(edges)}).one())


def _one_offs_between(_link: Link, spans: int, most: int) -> Executable:
    def count(n: int) -> Any:
        at = once.c.run_at
        within = select(at).where(at >= bindparam(f"edge{n}"), at < bindparam(f"edge{n + 1}"))
        counted = within.order_by(at).limit(literal_column(str(most))).subquery()
        return select(func.count()).select_from(counted).scalar_subquery()

    return select(*map(count, range(spans)))
