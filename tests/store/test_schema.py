import io
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import inspect, text

from celery_taskq_beat import (
    Scheduler,
    StoreNotReady,
    StoreUnavailable,
    cancel_scheduled,
    list_scheduled,
    schedule_once,
)
from celery_taskq_beat.model import Call
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import beats, schema, tables
from celery_taskq_beat.store.columns import metadata
from celery_taskq_beat.testing import ManualBeat
from tests.support.databases import opened
from tests.support.marks import on_postgresql

SOON = datetime(2040, 1, 1, 0, 0, 0, 600000, tzinfo=UTC)


def differences(database):
    with database.raw_connection() as connection:
        options = {"version_table": schema.VERSION_TABLE, "compare_server_default": False}
        options["include_name"] = tables.is_declared
        return compare_metadata(MigrationContext.configure(connection, opts=options), metadata)


def test_the_migrations_build_the_declared_tables(database):
    assert differences(database) == []


def test_head_is_the_latest_revision():
    assert ScriptDirectory.from_config(schema.alembic_config()).get_heads() == [schema.HEAD]


def test_several_threads_migrate_at_once(store_url):
    def migrate(_):
        with opened(store_url) as database:
            schema.migrate(database)
            return schema.inspect(database).verdict

    with ThreadPoolExecutor(3) as threads:
        assert set(threads.map(migrate, range(3))) == {"ready"}


def test_a_migration_that_was_cut_short_is_finished(store_url):
    """MySQL cannot roll a new table back."""
    with opened(store_url) as database:
        schema.migrate(database)
        with database.connect() as link:
            for statement in ("DELETE FROM taskq_version", "DROP TABLE taskq_keys"):
                link.execute(text(statement))
        assert schema.migrate(database).verdict == "missing"
        assert differences(database) == []


def test_a_store_of_the_first_revision_keeps_its_rows(app, store_url, monkeypatch):
    app.conf.taskq_url = store_url
    with opened(store_url) as database:
        with monkeypatch.context() as first_release:
            first_release.setattr(schema, "HEAD", "0001")
            schema.migrate(database)
        payload = Runtime.of(app).codec.encode(Call("x", ["kept"], {}, {}))
        row = {"version": 1, "run_key": "key", "actor": "x", "task_id": "id", "payload": payload}
        with database.connect() as link:
            link.execute(tables.once.insert(), {**row, "run_at": SOON, "due_at": SOON})
        assert schema.migrate(database).verdict == "behind"
        assert differences(database) == []
        assert schema.inspect(database) == (schema.HEAD, "0001")  # Older code may go on using it.
    assert [each.task_id for each in list_scheduled()] == ["id"]


def test_the_printed_sql_builds_the_same_store(store_url):
    with opened(store_url) as database:
        schema.write_sql(database, script := io.StringIO())
        with database.raw_connection() as connection:
            for statement in filter(str.strip, script.getvalue().split(";\n\n")):
                connection.exec_driver_sql(statement)
        assert (schema.inspect(database).verdict, differences(database)) == ("ready", [])


def test_a_newer_store_works_until_it_names_a_later_oldest_revision(app, store_url):
    app.conf.taskq_url = store_url
    with opened(store_url) as database:
        schema.migrate(database)
        with database.connect() as link:
            link.execute(text("UPDATE taskq_version SET version_num = '9999'"))
            assert schema.migrate(database).verdict == "ready"
            link.execute(tables.store.update().values(oldest_revision="9998"))
    for use in (lambda: Scheduler(app), list_scheduled):
        with pytest.raises(StoreNotReady, match="Upgrade celery-taskq-beat"):
            use()


def test_only_beat_creates_a_store(app, store_url, tmp_path):
    app.conf.update(taskq_url=store_url, taskq_auto_migrate=False)
    for use in (lambda: Scheduler(app), lambda: schedule_once(app.signature("x"), run_at=SOON)):
        with pytest.raises(StoreNotReady, match=r"no store at .*taskq_url.*migrate up"):
            use()
    assert not list(tmp_path.glob("*.sqlite3"))
    app.conf.taskq_auto_migrate = True
    Scheduler(app).close()
    assert list(list_scheduled()) == []


def test_a_connection_to_another_database_is_refused_and_stays_usable(app, store_url):
    with opened(store_url) as database, database.raw_connection() as connection:
        with pytest.raises(StoreNotReady, match="no store at the given connection"):
            schedule_once(app.signature("x"), run_at=SOON, connection=connection)
        assert connection.scalar(text("SELECT 1")) == 1


def test_the_default_file_takes_writes_once_a_beat_has_used_it(app, caplog):
    database = Runtime.of(app).database
    schema.migrate(database)
    with pytest.raises(StoreNotReady, match=r"No beat has ever .*celerybeat-schedule.*taskq_url"):
        schedule_once(app.signature("x"), run_at=SOON)
    with database.connect() as link:
        beats.heartbeat(link, "beat", "fingerprint")
        schedule_once(app.signature("x"), run_at=SOON, run_key="before")
        assert "No beat" not in caplog.text
        link.execute(tables.beats.update().values(seen_at=link.now() - timedelta(minutes=6)))

    schedule_once(app.signature("x"), run_at=SOON, run_key="successor")
    assert cancel_scheduled("before")

    assert [each.run_key for each in list_scheduled()] == ["successor"]
    assert caplog.text.count("No beat has used the default store") == 1


@on_postgresql
def test_a_schema_of_its_own(app, store_url):
    app.conf.update(taskq_schema="Odd jobs", beat_schedule={"a": {"task": "x", "schedule": 60}})
    with ManualBeat(app, url=store_url) as beat:
        schedule_once(app.signature("y"), run_in=1, idempotency_key="k")
        assert [task.actor for task in beat.advance(60)] == ["y", "x"]
        assert inspect(Runtime.of(app).database.engine).get_table_names() == []


@pytest.mark.parametrize(
    ("store_kind", "statement"),
    [("mysql", "SET time_zone = '+08:00'"), ("postgresql", "SET LOCAL timezone = 'Asia/Shanghai'")],
)
def test_the_sessions_zone_changes_no_instant(app, migrated_url, database, statement):
    app.conf.taskq_url = migrated_url
    with database.transaction() as link:
        link.execute(text(statement))
        schedule_once(app.signature("x"), run_at=SOON, connection=link.executor)
        assert [entry.run_at for entry in list_scheduled(connection=link.executor)] == [SOON]
        assert abs(link.now() - datetime.now(UTC)) < timedelta(minutes=1)
    assert [entry.run_at for entry in list_scheduled()] == [SOON]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_it_works_after_a_fork(app, migrated_url):
    app.conf.taskq_url = migrated_url
    schedule_once(app.signature("x"), run_at=SOON, run_key="parent")
    if not (child := os.fork()):
        try:
            schedule_once(app.signature("x"), run_at=SOON, run_key="child")
            Runtime.of(app).database.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert [entry.run_key for entry in list_scheduled()] == ["parent", "child"]


@pytest.mark.parametrize(
    ("store_kind", "statement"),
    [("postgresql", "SELECT pg_sleep(3)"), ("mysql", "SELECT 1 FROM taskq_store WHERE SLEEP(3)")],
)
def test_a_server_that_does_not_answer_times_out(migrated_url, statement):
    with opened(migrated_url, timeout=1) as database:
        with pytest.raises(StoreUnavailable), database.connect() as link:
            link.execute(text(statement))
        assert schema.inspect(database).verdict == "ready"
