"""Pieces that several queries share."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, Executable, Table, case, func, select

from celery_taskq_beat.store.columns import Exact
from celery_taskq_beat.store.engine.bulk import LIGHT_PAYLOAD, chunks
from celery_taskq_beat.store.engine.link import Link, Parameters

# Payloads that are not light are read a few at a time, which bounds the memory that a batch takes.
HEAVY_PER_PAGE = 8

WithPayload = TypeVar("WithPayload", bound=Any)


def has_tag(table: Table, tag: str) -> ColumnElement[bool]:
    """No index serves it: see `store.filters`. LIKE would ignore letter case on SQLite."""
    tags = table.c.tags
    return func.length(func.replace(tags, f"\n{tag}\n", "", type_=Exact())) < func.length(tags)


def light_payload(table: Table) -> ColumnElement[Any]:
    """The payload, or NULL for `with_heavy_payloads` to fill in."""
    return case((func.length(table.c.payload) <= LIGHT_PAYLOAD, table.c.payload))


def with_heavy_payloads(
    link: Link, table: Table, rows: list[WithPayload], key: str = "id"
) -> list[WithPayload]:
    """The leading rows whose payloads fit one batch. A row that is gone by now is left out."""
    heavy = [position for position, row in enumerate(rows) if row.payload is None]
    if not heavy:
        return rows
    if len(heavy) > HEAVY_PER_PAGE:
        rows = rows[: heavy[HEAVY_PER_PAGE]]
    ids = [getattr(row, key) for row in rows if row.payload is None]
    found = dict(rows_among(link, _payloads, ids, table))
    return [
        row._replace(payload=found[getattr(row, key)]) if row.payload is None else row
        for row in rows
        if row.payload is not None or getattr(row, key) in found
    ]


def _payloads(link: Link, table: Table) -> Executable:
    return select(table.c.id, table.c.payload).where(link.dialect.among(table.c.id, "keys"))


def rows_among(link: Link, build: Any, keys: Sequence[Any], *arguments: Any) -> list[Any]:
    """The rows of a prepared statement whose list parameter is named `keys`."""
    statement = link.prepared(build, *arguments)
    return [row for part in chunks(keys) for row in link.execute(statement, {"keys": part}).all()]


def change_among(link: Link, build: Any, keys: Sequence[Any], *arguments: Any) -> int:
    """Runs such a statement for its effect, and counts the rows that it changed."""
    statement = link.prepared(build, *arguments)
    return sum(link.execute(statement, {"keys": part}).rowcount for part in chunks(keys))


def delete_among(link: Link, column: Any, keys: Sequence[Any]) -> int:
    return change_among(link, _delete, keys, column.table, column.name)


def _delete(link: Link, table: Table, name: str) -> Executable:
    return link.dialect.delete_among(table, name, link.schema)


def exceeds(link: Link, query: Any, count: int, bound: Parameters = None) -> bool:
    """Whether `query` has more than `count` rows. It reads no further."""
    return link.execute(query.offset(count).limit(1), bound).first() is not None


def count_up_to(link: Link, queries: Iterable[Any], most: int | None) -> int:
    """The rows of all the queries. It reads no more than `most`."""
    total = 0
    for query in queries:
        rows = query.limit(None if most is None else most - total).subquery()
        total += link.execute(select(func.count()).select_from(rows)).scalar_one()
    return total


def page_after(
    link: Link, query: Any, order: tuple[Any, Any], position: tuple[Any, Any] | None
) -> Iterator[Any]:
    """The rows of `query` that follow `position` in `order`."""
    query = query.order_by(*order)
    if position is None:
        return iter(link.execute(query))
    bound = {"after_first": position[0], "after_second": position[1]}
    return iter(link.execute(query.where(link.dialect.after(*order)), bound))
