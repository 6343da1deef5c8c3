"""The `taskq_beat` fixture. Every pytest run loads this module, so it imports lazily."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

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
def taskq_beat(taskq_app: "Celery") -> "Iterator[ManualBeat]":
    """A manual beat and clock on a scratch store."""
    from celery_taskq_beat.testing import ManualBeat

    with ManualBeat(taskq_app) as beat:
        yield beat
