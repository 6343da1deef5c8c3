"""Runs code on daemon threads, and closes the Django connections that it leaves open."""

import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from celery import Celery

Result = TypeVar("Result")


def in_background(
    app: Celery, name: str, call: Callable[..., Result], *args: Any
) -> Future[Result]:
    future: Future[Result] = Future()

    def run() -> None:
        app.set_current()
        try:
            future.set_result(call(*args))
        except BaseException as error:
            future.set_exception(error)
        finally:
            close_django_connections()

    threading.Thread(target=run, name=f"taskq-{name}", daemon=True).start()
    return future


def close_django_connections() -> None:
    """Closes this thread's, as a worker does between tasks: Django never reopens a dropped one."""
    if _uses_django():
        for connection in sys.modules["django.db"].connections.all(initialized_only=True):
            if connection.connection is not None and not connection.in_atomic_block:
                with suppress(Exception):  # Django forgets the connection all the same.
                    connection.close()


async def with_own_django_connections(awaitable: Awaitable[Result]) -> Result:
    """Django's async queries would share one thread, and its connection, for the process's life."""
    if not _uses_django():
        return await awaitable
    from asgiref.sync import ThreadSensitiveContext, sync_to_async

    async with ThreadSensitiveContext():
        try:
            return await awaitable
        finally:
            await sync_to_async(close_django_connections)()


def _uses_django() -> bool:
    is_loaded = hasattr(sys.modules.get("django.db"), "connections")
    return is_loaded and sys.modules["django.conf"].settings.configured
