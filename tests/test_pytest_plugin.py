"""The `taskq_beat` fixture, with calls that pass `connection=`."""

import asyncio
import json
from contextlib import closing, suppress

import pytest
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session
from sqlalchemy.pool import NullPool

from celery_taskq_beat import ConfigurationError, aio, schedule_once
from celery_taskq_beat.testing import ManualBeat
from tests.support.databases import plain_engine
from tests.support.django_site import SITE, entry_of
from tests.support.marks import on_sqlite


@pytest.fixture
def taskq_app(app, tasks):
    return app


def arguments(fired):
    return [task.args[0] for task in fired]


@pytest.mark.usefixtures("no_django_leftovers")
def test_under_pytest_django(project, store_url):
    site = {"DATABASES": {"default": entry_of(store_url)}, "pymysql": True, "USE_TZ": True}
    project.env |= {"SITE": json.dumps(site), "DJANGO_SETTINGS_MODULE": "site_settings"}
    project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    plugins = ["-pno:cacheprovider", "-pcelery_taskq_beat.pytest_plugin", "-ppytest_django.plugin"]
    start = f"import sys, pytest; sys.path.append({str(SITE)!r}); sys.exit(pytest.main())"
    checks = str(SITE / "shop" / "pytest_checks.py")
    done = project.run("-c", start, *plugins, f"--rootdir={SITE}", "--noconftest", checks)
    assert "9 passed" in done.stdout


class TestASessionThatCommits:
    @pytest.fixture
    def taskq_connection(self, migrated_url):
        with Session(plain_engine(migrated_url)) as session:
            yield session

    def test_only_what_is_committed_fires(self, taskq_beat, taskq_connection):
        session = taskq_connection
        for label, end in (("kept", session.commit), ("undone", session.rollback)):
            schedule_once("note", label, run_in=60, connection=session)
            with pytest.raises(ConfigurationError, match="not committed yet"):
                taskq_beat.tick()
            end()
        assert arguments(taskq_beat.advance(60)) == ["kept"]


class TestASessionInsideATransaction:
    @pytest.fixture
    def taskq_connection(self, store_url):
        engine = plain_engine(store_url)
        with closing(engine.connect()) as connection, connection.begin() as outer:
            yield Session(connection, join_transaction_mode="create_savepoint")
            outer.rollback()

    def test_only_what_is_committed_fires(self, taskq_beat, taskq_connection):
        session = taskq_connection
        for label, end in (("kept", session.commit), ("undone", session.rollback)):
            schedule_once("note", label, run_in=60, connection=session)
            end()
        assert arguments(taskq_beat.advance(60)) == ["kept"]

    @on_sqlite
    def test_another_connection_is_refused(self, taskq_beat, store_url):
        with Session(plain_engine(store_url)) as other, pytest.raises(ConfigurationError):
            schedule_once("note", run_in=60, connection=other)


def test_an_async_session(taskq_app, tmp_path):
    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/shop", poolclass=NullPool)

    async def order():
        async with AsyncSession(engine) as session:
            with ManualBeat(taskq_app, connection=session) as beat:
                await aio.schedule_once("note", "kept", run_in=60, connection=session)
                with pytest.raises(ConfigurationError, match="not committed yet"):
                    beat.tick()
                await session.commit()
                return beat.advance(60)

    assert arguments(asyncio.run(order())) == ["kept"]


@on_sqlite
def test_a_scratch_store_fails_even_if_the_error_is_caught(taskq_beat, migrated_url):
    with Session(plain_engine(migrated_url)) as session, suppress(ConfigurationError):
        schedule_once("note", run_in=60, connection=session)
    with pytest.raises(ConfigurationError, match="taskq_connection"):
        taskq_beat.advance(60)


def test_a_database_in_memory_is_refused(taskq_app):
    with pytest.raises(ConfigurationError, match="Use a file"):
        ManualBeat(taskq_app, connection=Session(create_engine("sqlite://")))
