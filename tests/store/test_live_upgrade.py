"""Migrating a PostgreSQL store that other processes are using."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import Engine, event, text

from celery_taskq_beat import StoreUnavailable
from celery_taskq_beat.store import schema
from tests.support.databases import opened
from tests.support.marks import on_postgresql
from tests.support.waiting import wait_until

pytestmark = on_postgresql

IS_WAITING = text(
    "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = CAST('taskq_once' AS regclass)"
    " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
)


@pytest.fixture
def old_store(store_url, monkeypatch):
    with opened(store_url) as database:
        with monkeypatch.context() as release:
            release.setattr(schema, "HEAD", "0003")
            schema.migrate(database)
        yield database


def test_it_deadlocks_with_nobody(old_store):
    """A claim of one-offs goes on to the fires, which earlier revisions alter."""
    with ThreadPoolExecutor(1) as thread:
        with old_store.transaction() as claim:
            claim.execute(text("SELECT 1 FROM taskq_once"))
            migration = thread.submit(schema.migrate, old_store)
            wait_until(lambda: claim.execute(IS_WAITING).first(), "the migration", interval=0.01)
            claim.execute(text("SELECT 1 FROM taskq_fires"))
        assert migration.result().verdict == "behind"
    assert schema.inspect(old_store).verdict == "ready"


def test_it_gives_way_to_a_long_transaction(old_store, monkeypatch):
    monkeypatch.setattr(schema, "_TABLES_SECONDS", 0)
    with old_store.transaction() as dump:
        dump.execute(text("SELECT 1 FROM taskq_fires"))
        with pytest.raises(StoreUnavailable, match=r"Nothing was changed.*pg_dump"):
            schema.migrate(old_store)
    assert schema.inspect(old_store).revision == "0003"


def test_a_large_table_has_minutes_for_its_index(old_store):
    limits = set()

    def note_limit(connection, _cursor, statement, *_):
        if statement.startswith("CREATE INDEX"):
            limits.add(connection.exec_driver_sql("SHOW statement_timeout").scalar())

    event.listen(Engine, "before_cursor_execute", note_limit)
    try:
        schema.migrate(old_store)
    finally:
        event.remove(Engine, "before_cursor_execute", note_limit)
    assert limits == {"8min"}
