"""Pending one-offs."""

from collections.abc import Sequence
from datetime import datetime
from operator import attrgetter
from typing import Any

from sqlalchemy import Executable, Insert, Integer, Row, bindparam, literal_column, null, select

from celery_taskq_beat.model.changes import ChangeAction, NewChange, current_author
from celery_taskq_beat.model.rows import OneOffRow
from celery_taskq_beat.store import changes
from celery_taskq_beat.store.engine.bulk import CHUNK, insert_rows, update_rows
from celery_taskq_beat.store.engine.dialects import by_index
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.engine.queries import delete_among, has_tag, page_after, rows_among
from celery_taskq_beat.store.tables import once

_REPLACED = tuple(name for name in OneOffRow._fields if name not in ("id", "run_key"))
_WRITTEN = ("run_key", *_REPLACED)
_written = attrgetter(*_WRITTEN)
_ONE = literal_column("1", Integer)  # PyMySQL takes no parameter after the rows of a bulk insert.


def put(link: Link, rows: Sequence[OneOffRow]) -> set[str]:
    """Stores entries with distinct run keys, and gives the keys that replaced one.

    The application's own entries stay out of the audit trail. A single one of those takes a
    single statement, so it needs no transaction.
    """
    if current_author().is_application:
        return _put(link, rows)
    times = dict(rows_among(link, _times, [row.run_key for row in rows]))
    replaced = _put(link, rows)
    changes.record(
        link, [change_of(row, "scheduled", times.get(row.run_key), row.run_at) for row in rows]
    )
    return replaced


def change_of(
    row: OneOffRow | Row[Any], action: ChangeAction, before: datetime | None, after: datetime | None
) -> NewChange:
    """The audit trail's record of an entry whose `run_at` was `before`, and is `after`."""
    return NewChange(action, row.actor, run_key=row.run_key, fields={"run_at": (before, after)})


def _times(link: Link) -> Executable:
    return select(once.c.run_key, once.c.run_at).where(link.dialect.among(once.c.run_key, "keys"))


def _put(link: Link, rows: Sequence[OneOffRow]) -> set[str]:
    if len(rows) == 1:
        result = link.execute(
            link.prepared(_put_one), dict(zip(_WRITTEN, _written(rows[0]), strict=True))
        )
        # MySQL counts a replacement as two rows.
        writes = result.scalar_one() if link.dialect.has_returning else result.rowcount
        return {rows[0].run_key} if writes > 1 else set()
    ordered = sorted(map(_written, rows))  # One order for all callers avoids deadlocks.
    insert_rows(link, link.prepared(_upsert), _WRITTEN, ordered)
    return {row.run_key for row in rows_among(link, _replaced, [row.run_key for row in rows])}


def _upsert(link: Link) -> Insert:
    def replacement(new: Any) -> dict[str, Any]:
        return {name: new[name] for name in _REPLACED} | {"version": once.c.version + _ONE}

    return link.dialect.upsert(once, ["run_key"], replacement)


def _put_one(link: Link) -> Executable:
    upsert = _upsert(link).inline()
    return upsert.returning(once.c.version) if link.dialect.has_returning else upsert


def _replaced(link: Link) -> Executable:
    chosen = link.dialect.among(once.c.run_key, "keys")
    return select(once.c.run_key).where(chosen, once.c.version > 1)


def cancel(link: Link, run_key: str) -> bool:
    """An application may cancel as often as it schedules, so its records are routine ones."""
    row = link.execute(link.prepared(_lock_one), {"key": run_key}).first()
    if row is None or not link.execute(link.prepared(_cancel), {"key": run_key}).rowcount:
        return False
    change = change_of(row, "cancelled", row.run_at, None)
    changes.record(link, [change], routine=current_author().is_application)
    return True


def _lock_one(_link: Link) -> Executable:
    query = select(*once.c["run_key", "actor", "run_at"]).where(once.c.run_key == bindparam("key"))
    return query.with_for_update()


def _cancel(_link: Link) -> Executable:
    return once.delete().where(once.c.run_key == bindparam("key"))


def lock(link: Link, run_keys: Sequence[str]) -> dict[int, int]:
    """Locks the entries that nobody else holds, and gives their versions by id.

    It goes by run key, as callers do: on MySQL, another order of locks would deadlock with theirs.
    """
    return dict(rows_among(link, _lock, run_keys))


def _lock(link: Link) -> Executable:
    query = select(once.c.id, once.c.version).where(link.dialect.among(once.c.run_key, "keys"))
    return by_index(query, once, "taskq_once_run_key").with_for_update(skip_locked=True)


def remove(link: Link, ids: Sequence[int]) -> None:
    delete_among(link, once.c.id, ids)


def postpone(link: Link, waits: Sequence[tuple[int, datetime, str]]) -> None:
    """Gives locked entries, by id, the time of their next attempt and the reason."""
    update_rows(link, once, ("id", "due_at", "error", "version"), [(*wait, 1) for wait in waits])


def page(
    link: Link,
    after: OneOffRow | None,
    *,
    before: datetime | None = None,
    since: datetime | None = None,
    actor: str | None = None,
    run_key: str | None = None,
    tag: str | None = None,
    with_payload: bool = False,
    limit: int = CHUNK,
) -> list[OneOffRow]:
    """The next entries in order of time."""
    conditions: list[Any] = [once.c.run_at < before] if before else []
    conditions += [once.c.run_at >= since] if since else []
    conditions += [once.c.actor == actor] if actor is not None else []
    conditions += [once.c.run_key == run_key] if run_key is not None else []
    conditions += [has_tag(once, tag)] if tag is not None else []
    columns = [once.c[n] if with_payload or n != "payload" else null() for n in OneOffRow._fields]
    query = select(*columns).where(*conditions).limit(limit)
    position = (after.run_at, after.id) if after else None
    return [
        OneOffRow(*row) for row in page_after(link, query, (once.c.run_at, once.c.id), position)
    ]
