"""A commit wakes a listening beat when it makes something due soon, and at no other time."""

import asyncio
import threading
import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest
from sqlalchemy import make_url, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from celery_taskq_beat import (
    OneOff,
    StoreUnavailable,
    aio,
    create_schedule,
    debounce,
    list_fires,
    list_scheduled,
    reschedule,
    resend,
    schedule_many,
    schedule_once,
)
from celery_taskq_beat.beat.waking import Waker
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import schema
from celery_taskq_beat.store.engine import listening
from celery_taskq_beat.store.engine.database import Database, parse_url
from tests.support.databases import execute, migrate, opened, plain_engine
from tests.support.django_site import entry_of
from tests.support.marks import on_postgresql, without_a_pooler
from tests.support.servers import PgBouncer, PostgreSQL
from tests.support.waiting import wait_until

pytestmark = on_postgresql
PATIENCE = 20
LISTENERS = (
    "SELECT pid FROM pg_locks JOIN pg_database ON oid = database"
    " WHERE locktype = 'advisory' AND datname = current_database()"
)


@pytest.fixture
def listen():
    with ExitStack() as stack:

        def start(url, longest_sleep=1, schema=None):
            database = stack.enter_context(opened(url, schema=schema))
            return stack.enter_context(listening.listening(database, longest_sleep))

        yield start


@pytest.fixture
def task(app, migrated_url):
    app.conf.taskq_url = migrated_url
    return app.signature("x")


@pytest.fixture(scope="module")
def server():
    class WithTwoPhases(PostgreSQL):
        def command(self):
            return [*super().command(), "--max_prepared_transactions=2"]

    with WithTwoPhases() as server:
        migrate(server.url)
        yield server


@pytest.fixture
def wake(app, caplog):
    """Starts a waker, and gives its alarm."""
    caplog.set_level("INFO")
    with ExitStack() as stack:

        def start(url, timeout=10):
            alarm, database = threading.Event(), Database(parse_url(url), timeout=timeout)
            stack.enter_context(closing(Waker(Runtime(app), database, alarm)))
            return alarm

        yield start


def was_woken(listener):
    """The server sends what it has for a listener before it answers."""
    listener.renew()
    return listener.wait(0)


def rings(alarm):
    has_rung = alarm.wait(PATIENCE)
    alarm.clear()
    return has_rung


WAYS = {
    "schedule_once": lambda task, wait, **on: schedule_once(task, run_in=wait, **on),
    "replacing": lambda task, wait, **on: schedule_once(task, run_in=wait, run_key="far", **on),
    "schedule_many": lambda task, wait, **on: schedule_many(
        [OneOff(task, run_in=9999), OneOff(task, run_in=wait)], **on
    ),
    "debounce": lambda task, wait, **on: debounce(task, run_key="far", wait=wait, **on),
    "reschedule": lambda task, wait, **on: reschedule("far", run_in=wait, **on),
}


@without_a_pooler
@pytest.mark.parametrize("way", WAYS)
def test_only_the_commit_of_a_near_one_off_wakes(task, migrated_url, listen, way):
    schedule_once(task, run_in=9999, run_key="far")
    listener, store = listen(migrated_url), WAYS[way]
    for wait, is_near in [(9999, False), (60, False), (0.5, True)]:
        store(task, wait)
        assert was_woken(listener) == is_near
    with Session(plain_engine(migrated_url)) as session:
        for end, is_kept in [(session.rollback, False), (session.commit, True)]:
            store(task, 0.5, connection=session)
            assert not was_woken(listener)
            end()
            assert was_woken(listener) == is_kept


@without_a_pooler
def test_a_fire_that_is_left_to_beat_wakes_it(task, migrated_url, listen):
    schedule, listener = create_schedule(task, "@yearly"), listen(migrated_url)
    fire = schedule.run_now()  # The caller sends this one.
    assert not was_woken(listener)
    with plain_engine(migrated_url).begin() as connection:
        resend(fire.id, connection=connection)
    assert was_woken(listener)
    with plain_engine(migrated_url).begin() as connection:
        schedule.run_now(force=True, connection=connection)
    assert was_woken(listener)
    assert [each.state for each in list_fires()] == ["unsent", "unsent"]


@without_a_pooler
@pytest.mark.parametrize("driver", ["asyncpg", "psycopg_async"])
def test_an_async_commit_wakes(task, migrated_url, listen, driver):
    pytest.importorskip(driver.removesuffix("_async"))
    listener = listen(migrated_url)

    async def enqueue():
        engine = create_async_engine(make_url(migrated_url).set(drivername=f"postgresql+{driver}"))
        async with AsyncSession(engine) as session, session.begin():
            await aio.schedule_once(task, run_in=0, connection=session)
        await engine.dispose()

    asyncio.run(enqueue())
    assert was_woken(listener)


@without_a_pooler
def test_djangos_commit_wakes(project, migrated_url, listen):
    listener = listen(migrated_url)
    project.write(taskq_url=migrated_url).python(
        f"""
        from django.conf import settings
        from django.db import connection, transaction
        from celery_taskq_beat import schedule_once

        settings.configure(DATABASES={{"default": {entry_of(migrated_url)!r}}})
        with transaction.atomic():
            schedule_once(note, run_in=0, connection=connection)
        """
    )
    assert was_woken(listener)


@without_a_pooler
def test_what_is_near_is_decided_at_the_commit(task, migrated_url, listen):
    listener = listen(migrated_url)
    with plain_engine(migrated_url).begin() as connection:
        schedule_once(task, run_in=1.3, connection=connection)
        connection.execute(text("SELECT pg_sleep(0.35)"))
    assert was_woken(listener)


@without_a_pooler
def test_a_beat_that_sleeps_longer_is_woken_for_more(task, migrated_url, listen):
    listener = listen(migrated_url, longest_sleep=5)
    for run_at in (datetime.now(UTC) + timedelta(seconds=4), datetime(1971, 1, 1, tzinfo=UTC)):
        schedule_once(task, run_at=run_at)
        assert was_woken(listener)


@without_a_pooler
def test_each_store_of_a_database_wakes_its_own_beats(app, store_url, listen):
    listeners = {}
    for name in (None, 'Odd "50%" :name'):
        with opened(store_url, schema=name) as database:
            schema.migrate(database)
        listeners[name] = listen(store_url, schema=name)
    for name in listeners:
        app.conf.update(taskq_url=store_url, taskq_schema=name)
        schedule_once(app.signature("x"), run_in=0)
        assert [each for each in listeners if was_woken(listeners[each])] == [name]


@without_a_pooler
def test_nothing_is_sent_while_no_beat_listens(task, migrated_url, listen):
    listener = listen(migrated_url)
    listener._connection.execute(text("SELECT pg_advisory_unlock_all()"))
    schedule_once(task, run_in=0)
    assert not was_woken(listener)


@pytest.mark.parametrize("ddl", ["TRUNCATE {}", "ALTER TABLE {} ADD note text"])
def test_tables_can_be_changed_in_the_transaction_where_no_beat_listens(task, migrated_url, ddl):
    schedule = create_schedule(task, "@yearly")
    with plain_engine(migrated_url).connect() as connection:
        schedule_once(task, run_in=0, connection=connection)
        schedule.run_now(connection=connection)
        for table in ("taskq_once", "taskq_fires"):
            connection.execute(text(ddl.format(table)))


@without_a_pooler
def test_a_data_migration_changes_its_own_tables_and_wakes(task, migrated_url, listen):
    listener = listen(migrated_url)
    with plain_engine(migrated_url).begin() as connection:
        connection.execute(text("CREATE TABLE orders (id integer)"))
        schedule_once(task, run_in=0, connection=connection)
        for ddl in ("ALTER TABLE orders ADD note text", "TRUNCATE orders", "DROP TABLE orders"):
            connection.execute(text(ddl))
    assert was_woken(listener)


def test_only_the_migration_needs_the_right_to_make_a_function(app, server, through_driver, listen):
    name = uuid4().hex
    url = through_driver(server.url)
    as_admin = make_url(url).set(database=name).render_as_string()
    with plain_engine(url, isolation_level="AUTOCOMMIT").connect() as admin:
        admin.execute(text(f'CREATE ROLE "{name}" LOGIN'))
        admin.execute(text(f'CREATE DATABASE "{name}" OWNER "{name}"'))
    execute(as_admin, "REVOKE USAGE ON LANGUAGE plpgsql FROM PUBLIC")
    url = app.conf.taskq_url = as_admin.replace("postgres@", f"{name}@")
    with pytest.raises(StoreUnavailable, match="permission denied for language plpgsql"):
        migrate(url)
    migrate(as_admin)
    execute(as_admin, "REVOKE ALL ON FUNCTION taskq_wake FROM PUBLIC")
    for kind in ("TABLES", "SEQUENCES"):
        execute(as_admin, f'GRANT ALL ON ALL {kind} IN SCHEMA public TO "{name}"')
    listener = listen(url)
    schedule_once(app.signature("x"), run_in=0)
    assert was_woken(listener)


@without_a_pooler
def test_a_store_that_has_lost_its_triggers_is_reported(store_url, wake, caplog):
    migrate(store_url)
    execute(store_url, "DROP FUNCTION taskq_wake CASCADE")
    wake(store_url)
    wait_until(lambda: "lacks its trigger taskq_wake" in caplog.text)
    assert "Commits wake beat" not in caplog.text


@pytest.mark.parametrize("constraints", ["DEFERRED", "IMMEDIATE"])
def test_two_phase_commit_works(app, server, through_driver, listen, constraints):
    url = app.conf.taskq_url = through_driver(server.url)
    listener = listen(url)
    with Session(plain_engine(url), twophase=True) as session, session.begin():
        session.execute(text(f"SET CONSTRAINTS ALL {constraints}"))
        entry = schedule_once(app.signature("x"), run_in=0, connection=session)
    assert entry.run_key in {each.run_key for each in list_scheduled()}
    schedule_once(app.signature("x"), run_in=0)
    assert was_woken(listener)


def test_nothing_listens_through_a_pooler(app, server, through_driver, wake, listen, caplog):
    with PgBouncer(server) as bouncer:
        url = app.conf.taskq_url = through_driver(bouncer.url)
        alarm = wake(url)
        wait_until(lambda: "through a pooler" in caplog.text)
        assert not alarm.is_set()
        assert execute(url, "SELECT pg_listening_channels()") == execute(url, LISTENERS) == []
        listener = listen(server.url)  # Callers may use the pooler all the same.
        schedule_once(app.signature("x"), run_in=0)
        assert was_woken(listener)


@pytest.mark.parametrize("fault", ["restart", "freeze"])
def test_listening_resumes(app, server, through_driver, wake, caplog, monkeypatch, fault):
    url = app.conf.taskq_url = through_driver(server.url)
    monkeypatch.setattr(listening, "SILENT_SECONDS", 3)
    alarm = wake(url, timeout=1)
    assert rings(alarm)
    begin, end = (server.stop, server.start) if fault == "restart" else (server.freeze, server.thaw)
    begin()
    try:
        wait_until(lambda: "cannot wake beat for now" in caplog.text)
    finally:
        end()
    assert rings(alarm)  # for what it may have missed
    schedule_once(app.signature("x"), run_in=0)
    assert rings(alarm)
    assert [each.levelname for each in caplog.records if each.levelno > 20] == ["WARNING"]


@without_a_pooler
def test_the_server_drops_a_frozen_listener(store_url, listen, monkeypatch):
    if execute(store_url, "SELECT current_setting('idle_session_timeout', true)") == [(None,)]:
        pytest.skip("Before PostgreSQL 14, only a full socket ends the session.")
    migrate(store_url)
    monkeypatch.setattr(listening, "SILENT_SECONDS", 0.3)
    listen(store_url)
    wait_until(lambda: not execute(store_url, LISTENERS), timeout=PATIENCE)


@without_a_pooler
def test_a_stream_of_commits_is_heard_in_batches(task, migrated_url, wake, monkeypatch):
    monkeypatch.setattr("celery_taskq_beat.beat.waking._GAP", 0.2)
    alarm, rung = wake(migrated_url), []
    assert rings(alarm)
    alarm.set = lambda: rung.append(time.monotonic())
    wait_until(lambda: schedule_once(task, run_in=0) and len(rung) > 2, interval=0)
    assert rung[2] - rung[0] >= 0.4
