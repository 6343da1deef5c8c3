"""Reads the tables of other schedulers."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from sqlalchemy import exc, literal_column, select, table, text

from celery_taskq_beat.errors import InvalidInput, StoreDamaged, StoreUnavailable
from celery_taskq_beat.model import values
from celery_taskq_beat.store.engine import borrowed
from celery_taskq_beat.store.engine.database import Database
from celery_taskq_beat.store.engine.link import Link

Record = Mapping[Any, Any]


@contextmanager
def link_to(database: Database) -> Iterator[Link]:
    if database.file and not database.file.is_file():  # Connecting would create it.
        raise InvalidInput(f"There is no database at {database}. Check the path.")
    try:
        with closing(database), database.connect() as link:
            yield link
    except StoreDamaged:
        raise InvalidInput(
            f"The source at {database} is damaged, or is no SQLite database. Check the path."
        ) from None
    except StoreUnavailable as error:
        raise StoreUnavailable(str(error).replace("The store", "The source", 1)) from None


@contextmanager
def link_through_django(
    connection: Any, statements: dict[Any, Any] | None = None
) -> Iterator[Link]:
    from django.db import Error

    try:
        with borrowed.executor_of(connection) as executor:
            yield Link(executor, None, None, {} if statements is None else statements)
    except (Error, exc.DBAPIError) as error:
        raise StoreUnavailable(f"Django's database failed: {values.cause(error)}") from None


def read_table(link: Link, name: str) -> list[Record] | None:
    """`None` if it is not there. Columns are not named, because they differ between releases."""
    names = {"name": name, "schema": link.schema}
    if not link.execute(text(link.dialect.table_exists), names).first():
        return None
    found = link.execute(select(literal_column("*")).select_from(table(name, schema=link.schema)))
    return list(found.mappings().all())
