"""The `taskq_beat` fixture. Every pytest run loads this module, so it imports lazily."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from celery import Celery

    from celery_taskq_beat.testing import ManualBeat


@pytest.fixture
def taskq_app() -> "Celery":
    """The app that `taskq_beat` serves: Celery's current one, unless you override this fixture."""
    from celery_taskq_beat import compat

    return compat.current_app()


@pytest.fixture
def taskq_connection(request: pytest.FixtureRequest, taskq_app: "Celery") -> Any:
    """What the code under test passes as `connection=`. Override it to give a SQLAlchemy session.

    It is Django's connection if pytest-django gives the test a database, and the store is there.
    """
    has_database = request.node.get_closest_marker("django_db") or (
        {"db", "transactional_db", "live_server"} & {*request.fixturenames}
    )
    if not (has_database and "pytest_django" in sys.modules):
        return None
    from django.conf import settings
    from django.db import connection

    entry = getattr(taskq_app.conf.get("taskq_url"), "database", None)
    if not settings.configured or entry is not connection.settings_dict:
        return None
    request.getfixturevalue("db")  # Until then, the connection leads to the real database.
    return connection


@pytest.fixture
def taskq_beat(taskq_app: "Celery", taskq_connection: Any) -> "Iterator[ManualBeat]":
    """A manual beat and clock, on the database of `taskq_connection` or else a scratch store."""
    from celery_taskq_beat.testing import ManualBeat

    with ManualBeat(taskq_app, connection=taskq_connection) as beat:
        yield beat
