"""Runs the store's statements on a Django connection.

SQLAlchemy compiles them and reads their results. Django keeps the connection and the transaction.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import cache, partial
from typing import Any

from django.db import connections, transaction
from sqlalchemy import URL, Connection, Engine, NullPool

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.store.engine.link import Executor, Link
from celery_taskq_beat.store.tables import metadata, store

_DRIVERS = {
    "sqlite3.dbapi2": "sqlite+pysqlite",
    "psycopg": "postgresql+psycopg",
    "psycopg2": "postgresql+psycopg2",
    "MySQLdb": "mysql+mysqldb",
    "pymysql": "mysql+pymysql",
}


@contextmanager
def django_executor(connection: Any) -> Iterator[Executor]:
    """What runs on it is atomic, and a savepoint inside the caller's `atomic()`."""
    _require_usable(connection)
    settings = connection.settings_dict
    engine = _engine(connection.alias, connection.Database, settings["HOST"], str(settings["NAME"]))
    with ExitStack() as stack:
        begin = cache(lambda: stack.enter_context(transaction.atomic(connection.alias)))
        # SQLite waits for its write lock only in a transaction that has not yet read.
        if connection.vendor != "sqlite":
            begin()
        with engine.connect() as lent:
            yield _Executor(lent, begin)


@contextmanager
def on_this_thread(connection: Any) -> Iterator[None]:
    """Lends a test's connection to the calling thread, as Django's live server does."""
    own = connections[connection.alias]
    connections[connection.alias] = connection
    connection.inc_thread_sharing()
    try:
        yield
    finally:
        connection.dec_thread_sharing()
        connections[connection.alias] = own


def remove_rows(link: Link) -> None:
    """Empties the store in a test database, as Django's flush does its own tables."""
    for table in metadata.sorted_tables:
        if table is not store:
            link.execute(table.delete())
    link.execute(store.update().values(app=None, fingerprint=None))


def _require_usable(connection: Any) -> None:
    alias = connection.alias
    if connection.Database.__name__ not in _DRIVERS:
        raise InvalidInput(
            f"connection is to {connection.display_name}, through {connection.Database.__name__}. "
            f"Give one to the store, through one of: {', '.join(_DRIVERS)}."
        )
    connection.close_if_health_check_failed()
    connection.ensure_connection()
    if alias not in connections or connections[alias].connection is not connection.connection:
        raise InvalidInput(
            f"connection is not this thread's {alias!r}, so atomic() would not cover it. "
            "Give django.db.connection, or django.db.connections[alias]."
        )
    if connection.vendor == "mysql" and connection.connection.character_set_name() != "utf8mb4":
        raise InvalidInput(
            f"The character set of the connection {alias!r} would garble some names. "
            "Add 'charset': 'utf8mb4' to its OPTIONS."
        )


@cache
def _engine(alias: str, driver: Any, host: str, name: str) -> Engine:
    """`create_engine` would add hooks that set up each connection as SQLAlchemy likes it."""
    url = URL.create(_DRIVERS[driver.__name__], host=host or None, database=name)
    options = {"use_native_hstore": False} if url.get_backend_name() == "postgresql" else {}
    kind: Any = url.get_dialect()
    lend: Any = partial(_Lent, alias)
    pool = NullPool(lend, reset_on_return=None)
    engine = Engine(pool, kind(dbapi=driver, **options), url, hide_parameters=True)
    with engine.connect() as connection:
        engine.dialect.initialize(connection)
    return engine


class _Executor:
    def __init__(self, connection: Connection, begin: Callable[[], object]) -> None:
        self.dialect = connection.dialect
        self.engine = connection.engine
        self._connection = connection
        self._begin = begin

    def execute(self, statement: Any, parameters: Any, /, *, execution_options: Any) -> Any:
        if statement.is_dml:
            self._begin()
        return self._connection.execute(statement, parameters, execution_options=execution_options)


class _Lent:
    """Django's connection as a driver's, which gives cursors and cannot be ended."""

    notices = ()  # SQLAlchemy would empty psycopg2's list

    def __init__(self, alias: str) -> None:
        self._django = connections[alias]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._django.connection, name)

    def _leave_to_django(self) -> None:
        return None

    commit = rollback = close = _leave_to_django

    def cursor(self) -> Any:
        """It raises Django's errors. Django's debugging cursor would log the tasks' arguments."""
        self._django.validate_thread_sharing()
        with self._django.wrap_database_errors:
            cursor = _plain_cursor(self._django.Database, self._django.connection)
        return self._django.make_cursor(cursor)


def _plain_cursor(driver: Any, connection: Any) -> Any:
    """A cursor without Django's ways of binding parameters and reading times."""
    if driver.__name__ == "psycopg":
        cursor = driver.Cursor(connection)
        oid = driver.adapters.types["timestamptz"].oid
        cursor.adapters.register_loader(oid, driver.adapters.get_loader(oid, driver.pq.Format.TEXT))
        return cursor
    cursor = connection.cursor()
    if driver.__name__ == "sqlite3.dbapi2":
        cursor.row_factory = _with_times_as_text
    return cursor


def _with_times_as_text(_cursor: object, row: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(value.isoformat(" ") if isinstance(value, datetime) else value for value in row)
