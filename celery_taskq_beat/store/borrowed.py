"""Finds the connection inside whatever a caller passes as `connection=`."""

from typing import Any

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.store.dialects import DIALECTS
from celery_taskq_beat.store.link import Executor


def executor_of(given: Any) -> Executor:
    if hasattr(given, "run_sync") or (hasattr(given, "session_factory") and _is_async(given)):
        raise InvalidInput(
            f"connection is an {type(given).__name__}. Await the same call from "
            "celery_taskq_beat.aio instead."
        )
    if hasattr(given, "get_bind"):  # a Session, scoped or not
        given = given.connection()
    elif hasattr(given, "in_atomic_block"):
        from celery_taskq_beat.store.django_connection import executor_for

        given = executor_for(given)
    if not (hasattr(given, "execute") and hasattr(given, "dialect")):
        raise InvalidInput(
            f"connection is a {type(given).__name__}. Give a SQLAlchemy Connection or Session, "
            "or a Django connection."
        )
    if given.dialect.name not in DIALECTS:
        raise InvalidInput(f"connection is to {given.dialect.name}. Give one to the store.")
    executor: Executor = given
    return executor


def _is_async(scoped_session: Any) -> bool:
    return hasattr(scoped_session(), "run_sync")
