"""Finds the connection inside whatever a caller passes as `connection=`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from sqlalchemy import false

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.store.engine import drivers, failures
from celery_taskq_beat.store.engine.dialects import DIALECTS
from celery_taskq_beat.store.engine.link import Executor, Link
from celery_taskq_beat.store.tables import store


def is_async(given: object) -> bool:
    return any(base.__module__.startswith("sqlalchemy.ext.asyncio") for base in type(given).__mro__)


@contextmanager
def executor_of(given: Any) -> Iterator[Executor]:
    if is_async(given):
        raise InvalidInput(
            f"connection is an {type(given).__name__}. Await the same call from "
            "celery_taskq_beat.aio instead."
        )
    with ExitStack() as stack:
        if hasattr(given, "get_bind"):  # a Session, scoped or not
            given = given.connection()
        elif hasattr(given, "in_atomic_block"):
            from celery_taskq_beat.store.engine.django_connection import django_executor

            given = stack.enter_context(django_executor(given))
        if not (hasattr(given, "execute") and hasattr(given, "dialect")):
            raise InvalidInput(
                f"connection is a {type(given).__name__}. Give a SQLAlchemy Connection or Session, "
                "or a Django connection."
            )
        drivers.require_tested(given.dialect.name, given.dialect.driver)
        try:
            yield given
        except Exception as error:
            failures.explain_stale_snapshot(error, DIALECTS[given.dialect.name])
            raise


def begin_writing(link: Link) -> None:
    """SQLite has no row locks. An empty write takes its one lock before anything is read."""
    if not link.dialect.has_row_locks:
        link.execute(store.update().where(false()).values(app=store.c.app))
