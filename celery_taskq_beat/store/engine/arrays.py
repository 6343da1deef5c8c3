"""Lists as PostgreSQL arrays.

They travel as JSON: psycopg writes an array item by item in Python, which cost a tenth of a burst.
"""

import json
from datetime import datetime
from typing import Any

from sqlalchemy import (
    ARRAY,
    JSON,
    ColumnElement,
    DateTime,
    Dialect,
    String,
    Text,
    TypeDecorator,
    bindparam,
    cast,
    func,
    select,
)

from celery_taskq_beat.store.columns import Instant, Lines


def _as_text(value: datetime | bytes) -> str:
    return value.isoformat() if isinstance(value, datetime) else f"\\x{value.hex()}"


_encode = json.JSONEncoder(default=_as_text, ensure_ascii=False, check_circular=False).encode


class _JsonList(TypeDecorator[list[Any]]):
    impl = Text
    cache_ok = True

    def __init__(self, of_lines: bool) -> None:
        super().__init__()
        self.of_lines = of_lines

    def process_bind_param(self, value: list[Any] | None, dialect: Dialect) -> str:
        return _encode([Lines.joined(item) for item in value or ()] if self.of_lines else value)


def array_for(column: ColumnElement[Any], parameter: str) -> ColumnElement[Any]:
    """The list that is bound to `parameter`, as an array of the column's type."""
    given = bindparam(parameter, type_=_JsonList(isinstance(column.type, Lines)))
    items = select(func.json_array_elements_text(cast(given, JSON))).scalar_subquery()
    return cast(func.array(items), ARRAY(plain_type(column)))


def plain_type(column: ColumnElement[Any]) -> Any:
    """The column's type for a cast: with no length, which would cut text silently."""
    kind = column.type
    if isinstance(kind, Instant):
        return DateTime(timezone=True)
    while isinstance(kind, TypeDecorator):
        kind = kind.impl_instance
    return Text() if isinstance(kind, String) else kind
