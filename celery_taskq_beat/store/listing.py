"""Schedules in order of their next fire, with filters and search, at a bounded cost."""

from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Executable, and_, func, literal_column, null, or_, select

from celery_taskq_beat.rows import ScheduleRow
from celery_taskq_beat.store.link import Link
from celery_taskq_beat.store.queries import has_tag
from celery_taskq_beat.store.schedules import COLUMNS, STATES
from celery_taskq_beat.store.tables import schedules

MOST_ACTORS = 200

_c = schedules.c
_SHOWN = select(*(null() if name == "payload" else _c[name] for name in COLUMNS))
# The terms that `STATES` lacks here let the database use an index.
FILTERS: dict[str, ColumnElement[bool]] = {
    "enabled": STATES["enabled"],
    "failing": and_(_c.consecutive_failures > literal_column("0"), ~_c.retired),
    "disabled": STATES["disabled"],
    "finished": STATES["finished"],
    "retired": and_(STATES["retired"], _c.declaration.is_not(None)),
}


class Position(NamedTuple):
    """A place in the order. Schedules that cannot fire come last, by id."""

    due_at: datetime | None
    id: int


class Wanted(NamedTuple):
    text: str | None = None
    actor: str | None = None
    tag: str | None = None
    state: str | None = None


def page(
    link: Link,
    wanted: Wanted,
    after: Position | None,
    limit: int,
    reach: int | None,
    actors: list[str],
) -> tuple[list[ScheduleRow], bool]:
    """The next rows, without payloads, and whether it is certain that none was passed over.

    No index serves text or tags, so they are looked for in only `reach` rows of each part.
    """
    indexed = [FILTERS[wanted.state]] if wanted.state else []
    indexed += [_c.actor == wanted.actor] if wanted.actor else []
    scanned = [has_tag(schedules, wanted.tag)] if wanted.tag else []
    scanned += [_mentions(word) for word in (wanted.text or "").split()]
    parts = _parts_after(link, after)
    bound = {"after_first": after.due_at, "after_second": after.id} if after else {}
    rows: list[ScheduleRow] = []
    is_complete = True
    for part in parts:
        query, edge = _SHOWN.where(part, *indexed, *scanned), None
        if scanned and reach:
            keys = select(_c.due_at, _c.id).where(part, *indexed).order_by(_c.due_at, _c.id)
            if edge := link.execute(keys.offset(reach).limit(1), bound).first():
                near = keys.limit(reach).subquery()
                query = _SHOWN.join(near, near.c.id == _c.id).where(*scanned)
        query = query.order_by(_c.due_at, _c.id).limit(limit - len(rows))
        rows += [ScheduleRow(*row) for row in link.execute(query, bound).all()]
        if len(rows) == limit:
            break
        is_complete = is_complete and not edge
    if not is_complete and wanted.text:
        query = _SHOWN.where(_by_identity(wanted.text, actors), or_(*parts), *indexed, *scanned)
        query = query.order_by(_c.due_at.is_(None), _c.due_at, _c.id).limit(limit)
        found = {row.id: ScheduleRow(*row) for row in link.execute(query, bound).all()}
        rows = sorted((found | {row.id: row for row in rows}).values(), key=_order)[:limit]
    return rows, is_complete


def _parts_after(link: Link, after: Position | None) -> list[ColumnElement[bool]]:
    """Databases disagree on where NULL sorts, so each part is its own range of the index."""
    if after is None:
        return [_c.due_at.is_not(None), _c.due_at.is_(None)]
    if after.due_at is None:
        return [and_(_c.due_at.is_(None), _c.id > after.id)]
    return [link.dialect.after(_c.due_at, _c.id), _c.due_at.is_(None)]


def _order(row: ScheduleRow) -> tuple[Any, ...]:
    return (row.due_at is None, row.due_at, row.id)


def _mentions(word: str) -> ColumnElement[bool]:
    # SQLite folds only ASCII letters, so the usual spellings of others are tried too.
    spellings = [word] if word.isascii() else _spellings(word)
    columns = (_c.actor, _c.name, _c.description, _c.tags)
    return or_(*(each.icontains(text, autoescape=True) for each in columns for text in spellings))


def _spellings(word: str) -> list[str]:
    return sorted({word, word.lower(), word.upper(), word.capitalize()})


def _by_identity(text: str, known: list[str]) -> ColumnElement[bool]:
    """What the index on `(actor, name)` can find: a part of an actor, or the start of a name."""
    words = text.split()
    named = [actor for actor in known if all(word.lower() in actor.lower() for word in words)]
    starts = sorted({start for each in (text, *words) for start in _spellings(each)})
    ranges = [and_(_c.actor.in_(known), _c.name.between(s, f"{s}\uffff")) for s in starts]
    return or_(_c.actor.in_(named), *ranges)


def actors(link: Link) -> list[str]:
    """The first `MOST_ACTORS` actors that have schedules, at one index probe each."""
    return list(link.execute(link.prepared(_actors)).scalars())


def _actors(link: Link) -> Executable:
    if link.dialect.name == "mysql":  # It skips through the index by itself.
        return select(_c.actor).distinct().order_by(_c.actor).limit(MOST_ACTORS)
    seen = select(func.min(_c.actor).label("actor")).cte("seen", recursive=True)
    following = select(func.min(_c.actor)).where(_c.actor > seen.c.actor).scalar_subquery()
    seen = seen.union_all(select(following).where(seen.c.actor.is_not(None)))
    return select(seen.c.actor).where(seen.c.actor.is_not(None)).limit(MOST_ACTORS)


def failing(link: Link, limit: int) -> list[ScheduleRow]:
    """Those with the most strikes."""
    query = _SHOWN.where(FILTERS["failing"]).order_by(_c.consecutive_failures.desc()).limit(limit)
    return [ScheduleRow(*row) for row in link.execute(query)]


def among(link: Link, ids: list[int]) -> list[ScheduleRow]:
    return [ScheduleRow(*row) for row in link.execute(link.prepared(_among), {"keys": ids}).all()]


def _among(link: Link) -> Executable:
    return _SHOWN.where(link.dialect.among(_c.id, "keys"))
