"""Fixtures for tests that drive a manual beat or a publisher in this process."""

import logging
from contextlib import closing
from types import SimpleNamespace

import pytest

from celery_taskq_beat.publisher import Publisher
from celery_taskq_beat.testing import ManualBeat
from tests.support import manual


@pytest.fixture
def tasks(app):
    """`note` and `other` take any arguments, and `boom` raises. `ran` has each run's."""
    ran = []

    def task(name, body=None, **options):
        def run(*args, **kwargs):
            ran.append((name, args, kwargs))
            return body() if body else None

        return app.task(name=name, shared=False, lazy=False, **options)(run)

    return SimpleNamespace(
        note=task("note"), other=task("other"), boom=task("boom", lambda: 1 / 0), add=task, ran=ran
    )


@pytest.fixture
def beat(app, tasks, migrated_url, caplog):
    """A manual beat on each database. It reads the app's declarations at its first tick."""
    caplog.set_level(logging.INFO, "celery_taskq_beat")
    app.conf.result_expires = None  # which leaves out celery.backend_cleanup
    with ManualBeat(app, url=migrated_url, start=manual.START) as beat:
        yield beat


@pytest.fixture
def publisher(app):
    with closing(Publisher(app)) as publisher:
        yield publisher


@pytest.fixture
def factories(monkeypatch):
    monkeypatch.setattr(manual, "factories", manual.Factories())
    yield manual.factories
    manual.factories.released.set()
