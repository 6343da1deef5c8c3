"""Lets a manual beat see what a test stores through `connection=`, or says why it cannot."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from sqlalchemy import URL, Connection, Engine

from celery_taskq_beat.errors import ConfigurationError, InvalidInput
from celery_taskq_beat.model import Clock
from celery_taskq_beat.store.engine import borrowed
from celery_taskq_beat.store.engine.database import Database
from celery_taskq_beat.store.engine.dialects import names_a_file
from celery_taskq_beat.store.engine.link import Link


def is_djangos(given: object) -> bool:
    return hasattr(given, "in_atomic_block")


def underlying(given: Any) -> Any:
    """The engine, connection or Django connection behind a session or a proxy."""
    if is_djangos(given):
        from django.db import connections

        return connections[given.alias]
    if hasattr(given, "get_bind"):
        given = given.get_bind()
    given = getattr(given, "sync_connection", None) or getattr(given, "sync_engine", given)
    if not isinstance(given, Engine | Connection):
        raise InvalidInput(
            f"connection is a {type(given).__name__}. Give a SQLAlchemy Engine, Connection or "
            "Session, or a Django connection."
        )
    return given


def url_of(connection: Engine | Connection) -> str | None:
    """`None` for a database in memory, which no second connection reaches."""
    url = connection.engine.url
    is_in_memory = names_a_file(url) and url.database in (None, "", ":memory:")
    return None if is_in_memory else url.render_as_string(hide_password=False)


def open_transaction(connection: Any) -> Callable[[], bool] | None:
    """If it is in a transaction, a function that tells whether that one is still open."""
    if is_djangos(connection):
        outermost = connection.atomic_blocks[:1]
        return (lambda: connection.atomic_blocks[:1] == outermost) if outermost else None
    transaction = connection.get_transaction() if hasattr(connection, "get_transaction") else None
    return (lambda: bool(transaction.is_active)) if transaction else None


def is_same_database(one: URL, other: URL) -> bool:
    """Goes by the database's name, since a host has many spellings."""
    names = [str(url.database) for url in (one, other)]
    return len(set(map(os.path.realpath, names) if names_a_file(one) else names)) == 1


class SharedConnection(Database):
    """A store that is reached only through a test's connection, inside its transaction."""

    def __init__(self, connection: Any, schema: str | None, clock: Clock) -> None:
        self._connection = connection
        self._lock = threading.RLock()  # Factories and `aio` calls come from other threads.
        with self._executor() as executor:
            url = executor.engine.url
            if executor.dialect.is_async:
                raise ConfigurationError(
                    "A manual beat cannot work inside an async connection's transaction. Give it "
                    "the AsyncEngine, and commit."
                )
        super().__init__(url, schema=schema, clock=clock)
        self.file = None

    def with_timeout(self, timeout: float) -> Database:
        return self

    @contextmanager
    def connect(self) -> Iterator[Link]:
        with self._executor() as executor:
            yield self.borrow(executor)

    transaction = connect

    @contextmanager
    def _executor(self) -> Iterator[Any]:
        with self._lock, ExitStack() as stack:
            if is_djangos(self._connection):
                from celery_taskq_beat.store.engine.django_connection import on_this_thread

                stack.enter_context(on_this_thread(self._connection))
            yield stack.enter_context(borrowed.executor_of(self._connection))
