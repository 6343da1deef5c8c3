"""Schedules in order of their next fire, with filters and search, at a bounded cost."""

from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Executable, and_, func, literal_column, null, or_, select

from celery_taskq_beat.model.rows import ScheduleRow
from celery_taskq_beat.store.columns import Exact
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.engine.queries import exceeds, has_tag
from celery_taskq_beat.store.schedules import STATES, row_columns
from celery_taskq_beat.store.tables import schedules

MOST_ACTORS = 200
_FEW = 1000

_c = schedules.c
_SHOWN = select(*row_columns(payload=null()))
_HAS_STRIKES = _c.consecutive_failures > literal_column("0")  # A parameter misses the index.
_NEVER_DUE = ("disabled", "finished", "retired")
FILTERS: dict[str, ColumnElement[bool]] = {
    "enabled": STATES["enabled"],
    "failing": and_(_HAS_STRIKES, ~_c.retired),
    "disabled": STATES["disabled"],
    "finished": STATES["finished"],
    "retired": STATES["retired"],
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
    search = _Search(link, wanted, after)
    if (wanted.actor or wanted.state == "failing") and search.has_few_candidates():
        return search.by_sorting(limit), True
    rows, is_complete = search.by_walking(limit, reach if wanted.text or wanted.tag else None)
    if not is_complete and wanted.text:
        rows += search.by_sorting(limit, _by_identity(wanted.text, actors))
        rows = sorted({row.id: row for row in rows}.values(), key=_order)[:limit]
    return rows, is_complete


class _Search:
    def __init__(self, link: Link, wanted: Wanted, after: Position | None) -> None:
        self._link = link
        self._wanted = wanted
        self._indexed = [FILTERS[wanted.state]] if wanted.state else []
        self._indexed += [_c.actor == wanted.actor] if wanted.actor else []
        self._parts = _parts_after(link, after)
        if wanted.state in _NEVER_DUE:
            self._parts = self._parts[-1:]
        self._bound = {"after_first": after.due_at, "after_second": after.id} if after else {}

    def has_few_candidates(self) -> bool:
        actor = self._wanted.actor
        return not self._exceeds(_SHOWN.where(_c.actor == actor if actor else _HAS_STRIKES), _FEW)

    def by_walking(self, limit: int, reach: int | None) -> tuple[list[ScheduleRow], bool]:
        """Follows the index of next fires, which is quick where many rows match."""
        rows: list[ScheduleRow] = []
        is_complete = True
        for part in self._parts:
            query = ordered = _SHOWN.where(part, *self._indexed).order_by(_c.due_at, _c.id)
            source: Any = schedules
            if reach:
                source = ordered.limit(reach).subquery()
                query = select(source).order_by(source.c.due_at, source.c.id)
            rows += self._read(query, source, limit - len(rows))
            if len(rows) == limit:
                break
            is_complete = is_complete and not (reach and self._exceeds(ordered, reach))
        return rows, is_complete

    def by_sorting(self, limit: int, *conditions: ColumnElement[bool]) -> list[ScheduleRow]:
        """Sorts by an expression that no index has, so the planner picks a filter's index."""
        query = _SHOWN.where(or_(*self._parts).is_(True), *self._indexed, *conditions)
        return self._read(query.order_by(_c.due_at.is_(None), _c.due_at, _c.id), schedules, limit)

    def _read(self, query: Any, source: Any, limit: int) -> list[ScheduleRow]:
        query = query.where(*_matching(source, self._wanted)).limit(limit)
        return [ScheduleRow._make(row) for row in self._link.execute(query, self._bound).all()]

    def _exceeds(self, query: Any, count: int) -> bool:
        return exceeds(self._link, query.with_only_columns(_c.id), count, self._bound)


def _parts_after(link: Link, after: Position | None) -> list[ColumnElement[bool]]:
    """Databases disagree on where NULL sorts, so each part is its own range of the index."""
    if after is None:
        return [_c.due_at.is_not(None), _c.due_at.is_(None)]
    if after.due_at is None:
        return [and_(_c.due_at.is_(None), _c.id > after.id)]
    return [link.dialect.after(_c.due_at, _c.id), _c.due_at.is_(None)]


def _order(row: ScheduleRow) -> tuple[Any, ...]:
    return (row.due_at is None, row.due_at, row.id)


def _matching(source: Any, wanted: Wanted) -> list[ColumnElement[bool]]:
    conditions = [has_tag(source, wanted.tag)] if wanted.tag else []
    about = source.c.actor + " " + source.c.name
    for optional in (source.c.description, source.c.tags):
        about += " " + func.coalesce(optional, "", type_=Exact(None))
    for word in (wanted.text or "").split():
        # SQLite folds only ASCII letters, so the usual spellings of others are tried too.
        spellings = [word] if word.isascii() else _spellings(word)
        conditions.append(or_(*(about.icontains(each, autoescape=True) for each in spellings)))
    return conditions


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
    if link.dialect.has_skip_scan:
        return select(_c.actor).distinct().order_by(_c.actor).limit(MOST_ACTORS)
    seen = select(func.min(_c.actor).label("actor")).cte("seen", recursive=True)
    following = select(func.min(_c.actor)).where(_c.actor > seen.c.actor).scalar_subquery()
    seen = seen.union_all(select(following).where(seen.c.actor.is_not(None)))
    return select(seen.c.actor).where(seen.c.actor.is_not(None)).limit(MOST_ACTORS)


def failing(link: Link, limit: int) -> list[ScheduleRow]:
    """Those with the most strikes."""
    query = _SHOWN.where(FILTERS["failing"]).order_by(_c.consecutive_failures.desc()).limit(limit)
    return [ScheduleRow._make(row) for row in link.execute(query)]


def among(link: Link, ids: list[int]) -> list[ScheduleRow]:
    return [
        ScheduleRow._make(row) for row in link.execute(link.prepared(_among), {"keys": ids}).all()
    ]


def _among(link: Link) -> Executable:
    return _SHOWN.where(link.dialect.among(_c.id, "keys"))
