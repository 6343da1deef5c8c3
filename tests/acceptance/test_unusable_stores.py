"""A store that no retry will mend stops beat with the cause. A first start may be cut short."""

import secrets
import signal
import sqlite3
from contextlib import closing, contextmanager

import pytest
from sqlalchemy import inspect, make_url

from celery_taskq_beat import StoreNotReady, create_schedule, list_schedules
from tests.support import services
from tests.support.databases import execute, migrate, plain_engine
from tests.support.marks import on_mysql, on_postgresql

OFTEN = 'app.conf.beat_schedule = {"often": {"task": "note", "schedule": 1}}\n'


def overwrite_table(file, table):
    with closing(sqlite3.connect(file)) as connection:
        [(size,)] = connection.execute("PRAGMA page_size")
        query = "SELECT rootpage FROM sqlite_master WHERE tbl_name = ? AND rootpage > 0"
        pages = [page for (page,) in connection.execute(query, [table])]
    with file.open("r+b") as opened:
        for page in pages:
            opened.seek((page - 1) * size)
            opened.write(b"\xff" * size)


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_bytes(b"not a database" * 1000),
        lambda file: file.write_bytes(file.read_bytes()[:10_000]),
        lambda file: overwrite_table(file, "taskq_once"),  # which beat reads only once it is ready
    ],
    ids=["overwritten", "cut-short", "one-table"],
)
def test_a_damaged_default_file_stops_beat_and_is_kept(project, damage):
    file = project.folder / "celerybeat-schedule.sqlite3"
    migrate(f"sqlite:///{file}")
    damage(file)
    before = file.stat()

    beat = project.write(OFTEN).beat(wait=False)

    assert beat.wait() != 0
    assert f"The store at {file} is damaged" in beat.log and "move the file away" in beat.log
    assert file.stat().st_ino == before.st_ino and file.stat().st_size >= before.st_size


@contextmanager
def database_with(options, url, kind):
    name, admin_url = f"taskq_test_{secrets.token_hex(6)}", services.admin_url_of(kind)
    execute(admin_url, f"CREATE DATABASE {name} {options}")
    try:
        yield make_url(url).set(database=name).render_as_string(hide_password=False)
    finally:
        execute(admin_url, f"DROP DATABASE {name}{' WITH (FORCE)' * (kind == 'postgresql')}")


@on_postgresql
@pytest.mark.each_driver
@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_a_database_that_is_not_unicode_stops_beat(project, app, migrated_url, encoding):
    options = f"ENCODING '{encoding}' LC_COLLATE 'C' LC_CTYPE 'C' TEMPLATE template0"
    with database_with(options, migrated_url, "postgresql") as url:
        beat = project.write(OFTEN, taskq_url=url).beat(wait=False)

        assert beat.wait() != 0
        assert f"has the encoding {encoding}" in beat.log and "ENCODING 'UTF8'" in beat.log
        assert inspect(plain_engine(f"{url}?client_encoding=utf8")).get_table_names() == []
        app.conf.taskq_url = url
        with pytest.raises(StoreNotReady, match=encoding):
            list_schedules()


@on_mysql
def test_a_mysql_database_in_latin1_holds_any_text(app, migrated_url):
    with database_with("CHARACTER SET latin1", migrated_url, "mysql") as url:
        migrate(url)
        app.conf.taskq_url = url
        create_schedule(app.signature("x"), 60, name="請求 🕰").disable(note="請求 🕰")
        assert [(each.name, each.disabled_note) for each in list_schedules()] == [("請求 🕰",) * 2]


def test_sigterm_during_the_first_migration_is_a_quiet_exit(project, store_url):
    hold_the_migration = """
import os, time
from sqlalchemy import Engine, event

@event.listens_for(Engine, "before_cursor_execute")
def hold(connection, cursor, statement, *_):
    if "CREATE TABLE" in statement and "taskq_fires" in statement and os.path.exists("hold"):
        record("migrating")
        time.sleep(120)
"""
    project.write(OFTEN + hold_the_migration, taskq_url=store_url)
    (project.folder / "hold").touch()
    beat = project.beat(wait=False)
    project.wait_for_runs(1, "migrating")

    beat.send(signal.SIGTERM)

    assert beat.wait() == 0
    assert "Traceback" not in beat.log and "ERROR" not in beat.log
    (project.folder / "hold").unlink()
    project.beat().wait_for_log("cron fired")
