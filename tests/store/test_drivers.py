"""Every driver commits, rolls back and times out alike, whatever the settings say."""

import sys
import time
from contextlib import contextmanager
from datetime import UTC, datetime

import pytest
from sqlalchemy import NullPool, StaticPool, create_mock_engine, make_url, select, text

from celery_taskq_beat import (
    ConfigurationError,
    InternalError,
    InvalidInput,
    StoreError,
    StoreNotReady,
    StoreUnavailable,
    create_schedule,
    list_scheduled,
    schedule_once,
)
from celery_taskq_beat.store import due, schema
from celery_taskq_beat.store.engine import dialects
from celery_taskq_beat.store.engine.database import Database, parse_url
from celery_taskq_beat.store.tables import store
from tests.support import services
from tests.support.databases import execute, opened, plain_engine
from tests.support.marks import on_mysql, on_postgresql, on_servers
from tests.support.waiting import wait_until

LATER = datetime(2100, 1, 1, tzinfo=UTC)


def rename(link, name):
    return link.execute(store.update().values(app=name))


def stored_name(url):
    return execute(url, select(store.c.app))[0].app


def check_commits(url, **options):
    with opened(url, engine_options=options) as database:
        with database.transaction() as link:
            rename(link, "in a transaction")
        assert stored_name(url.partition("?")[0]) == "in a transaction"
        with pytest.raises(KeyError), database.transaction() as link:
            rename(link, "rolled back")
            raise KeyError
        assert stored_name(url.partition("?")[0]) == "in a transaction"
        with database.transaction():
            pass
        for _ in range(2):  # The second one changes nothing, and still counts its row.
            with database.connect() as link:
                assert rename(link, "alone 🕰").rowcount == 1
        assert stored_name(url.partition("?")[0]) == "alone 🕰"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"isolation_level": "SERIALIZABLE"},
        {"execution_options": {"isolation_level": "SERIALIZABLE"}},
        {"skip_autocommit_rollback": True},
        {"pool_reset_on_return": None},
        {"pool_reset_on_return": "commit", "pool_pre_ping": True},
        {"poolclass": NullPool},
    ],
    ids=lambda options: "-".join(options),
)
def test_no_engine_option_changes_what_commits(migrated_url, options):
    check_commits(migrated_url, **options)


@pytest.mark.parametrize("autocommit", [True, False])
def test_the_drivers_own_autocommit_changes_nothing(migrated_url, autocommit):
    driver = parse_url(migrated_url).get_driver_name()
    if driver == "psycopg2":
        with pytest.raises(ConfigurationError, match="autocommit"):
            check_commits(migrated_url, connect_args={"autocommit": autocommit})
    elif driver == "pysqlite" and sys.version_info < (3, 12):
        check_commits(migrated_url, connect_args={"isolation_level": "DEFERRED"})
    else:
        check_commits(migrated_url, connect_args={"autocommit": autocommit})


def test_connections_from_a_creator_commit(migrated_url):
    engine = plain_engine(migrated_url)
    arguments, keywords = engine.dialect.create_connect_args(engine.url)
    keywords |= {"prepare_threshold": None} if engine.driver == "psycopg" else {}
    keywords |= {"charset": "utf8mb4"} if engine.name == "mysql" else {}
    check_commits(migrated_url, creator=lambda: engine.dialect.connect(*arguments, **keywords))


@on_mysql
def test_mysqls_session_settings_change_nothing(migrated_url):
    session = "SET completion_type = 'CHAIN', autocommit = 0"
    check_commits(migrated_url, connect_args={"init_command": session, "client_flag": 0})
    check_commits(f"{migrated_url}?autocommit=false&charset=latin1")


@on_postgresql
def test_the_clients_encoding_changes_nothing(migrated_url):
    check_commits(f"{migrated_url}?client_encoding=latin1")


@pytest.mark.parametrize("options", [{"poolclass": StaticPool}, {"pool": NullPool(object)}])
def test_a_shared_connection_is_refused(options):
    with pytest.raises(ConfigurationError, match="QueuePool or NullPool"):
        _ = Database(parse_url("sqlite:///file"), engine_options=options).engine


def test_a_callers_transaction_decides(app, migrated_url):
    app.conf.taskq_url = migrated_url
    with plain_engine(migrated_url).connect() as connection:
        for key, end in (("dropped", connection.rollback), ("kept", connection.commit)):
            schedule_once(app.signature("x"), run_at=LATER, run_key=key, connection=connection)
            assert list(list_scheduled()) == []
            end()
    assert [(each.run_key, each.run_at) for each in list_scheduled()] == [("kept", LATER)]


@contextmanager
def locked(url, what):
    with plain_engine(url).connect() as rival:
        if what == "row":
            rival.execute(select(store).with_for_update())
        elif rival.dialect.name == "postgresql":
            rival.execute(text("LOCK TABLE taskq_store"))
        else:
            rival.execute(text("LOCK TABLES taskq_store WRITE"))
        yield


def waiting_statements(url):
    if url.startswith("postgresql"):
        sessions = "pg_stat_activity WHERE datname = current_database() AND state = 'active'"
        return execute(url, f"SELECT 1 FROM {sessions} AND wait_event_type = 'Lock'")
    sessions = "information_schema.processlist WHERE db = DATABASE()"
    return execute(url, f"SELECT 1 FROM {sessions} AND info LIKE 'UPDATE%'")


@on_servers
@pytest.mark.parametrize(
    ("lock", "way"), [("row", "connect"), ("table", "connect"), ("row", "transaction")]
)
def test_a_statement_that_timed_out_is_gone_from_the_server(migrated_url, lock, way):
    with opened(migrated_url, timeout=1) as database, locked(migrated_url, lock):
        with pytest.raises(StoreUnavailable), getattr(database, way)() as link:
            rename(link, "too late")
        assert waiting_statements(migrated_url) == []
    assert stored_name(migrated_url) is None


@on_postgresql
def test_the_limit_does_not_outlive_its_statement(migrated_url):
    """A pooler would hand the session to someone else."""
    show = "SHOW statement_timeout"
    with opened(migrated_url, timeout=10) as database, database.raw_connection() as connection:
        assert connection.execute(text(show)).scalar() == "8s"
        with_parameter = text("SELECT current_setting(:name)").params(name="statement_timeout")
        assert connection.execute(with_parameter).scalar() == "8s"
        cursor = connection.connection.cursor()
        cursor.execute(show)
        assert [cursor.fetchone()] == execute(migrated_url, show)


@on_postgresql
def test_a_transaction_that_is_silent_after_many_writes_is_ended(migrated_url, monkeypatch):
    monkeypatch.setattr(dialects, "FROZEN_SECONDS", 0.2)
    unlocked = select(store).with_for_update(skip_locked=True)
    with (
        opened(migrated_url, timeout=10) as database,
        pytest.raises(StoreUnavailable),
        database.transaction() as link,
    ):
        assert link.execute(store.update(), [{"app": "one"}, {"app": "two"}]).rowcount == 2
        wait_until(lambda: execute(migrated_url, unlocked), "the row's release", timeout=10)
    assert stored_name(migrated_url) is None


@on_servers
def test_the_look_is_one_packet(migrated_url, proxy_to):
    traffic = []
    proxy = proxy_to(migrated_url, on_traffic=traffic.append)
    with opened(proxy.url) as database, database.connect() as link:
        traffic.clear()
        assert due.look(link).due == frozenset()
        assert traffic.count(False) == 1


@on_servers
def test_a_spare_connection_does_not_make_the_usual_one_idle(migrated_url):
    def next_connection():
        with database.raw_connection() as connection:
            return connection.connection.dbapi_connection

    with opened(migrated_url) as database:
        with database.connect(), database.connect():
            pass
        assert next_connection() is next_connection()


@on_servers
def test_a_frozen_server_times_out_and_is_used_again(migrated_url, proxy_to):
    proxy = proxy_to(migrated_url)
    with opened(proxy.url, timeout=1) as database:
        schema.inspect(database)
        proxy.stall()
        for _ in ("an open connection", "a new one"):
            began = time.monotonic()
            with pytest.raises(StoreUnavailable), database.connect() as link:
                link.now()
            assert time.monotonic() - began < 10
        proxy.resume()
        assert schema.inspect(database).verdict == "ready"


@on_servers
def test_a_commit_on_a_cut_connection_raises(migrated_url, proxy_to):
    proxy = proxy_to(migrated_url)
    with opened(proxy.url) as database:
        with pytest.raises(StoreUnavailable), database.transaction() as link:
            rename(link, "cut off")
            proxy.cut()
        assert schema.inspect(database).verdict == "ready"
    assert stored_name(migrated_url) is None


@on_postgresql
def test_a_silent_host_gives_way_to_the_next(migrated_url, proxy_to):
    silent, url = proxy_to(migrated_url), make_url(migrated_url)
    silent.stall()
    hosts = [f"127.0.0.1:{silent.port}", "{}:{}".format(*services.address_of(migrated_url))]
    both = url._replace(host=None, port=None).update_query_dict({"host": hosts})
    with opened(both.render_as_string(hide_password=False), timeout=1) as database:
        assert schema.inspect(database).verdict == "ready"


@pytest.mark.parametrize(
    "statement",
    [
        "SELEC :secret",
        "SELECT no_such_column, :secret FROM taskq_store",
        "SELECT no_such_function(:secret)",
        "SELECT elsewhere.id, :secret FROM taskq_store",
        "SELECT id, :secret FROM taskq_store, taskq_beats",
        "INSERT INTO taskq_store (id, oldest_revision, app) VALUES (1, '0001', :secret)",
        "INSERT INTO taskq_beats (id) VALUES (:secret)",
    ],
)
def test_a_wrong_statement_is_no_outage(database, statement):
    secret = "hunter" + "2"
    with pytest.raises(InternalError, match="this is a bug") as raised, database.connect() as link:
        link.execute(text(statement), {"secret": secret})
    assert not isinstance(raised.value, StoreError)
    assert statement[:5] in str(raised.value)
    assert secret not in str(raised.value)


def test_a_missing_table_is_no_outage(database):
    with pytest.raises(StoreNotReady, match="lacks a table"), database.connect() as link:
        link.execute(text("SELECT 1 FROM taskq_dropped"))


@on_servers
def test_a_stale_snapshot_names_the_mend(app, migrated_url, store_kind):
    app.conf.taskq_url = migrated_url
    schedule = create_schedule(app.signature("x"), 60)
    with plain_engine(migrated_url, isolation_level="REPEATABLE READ").connect() as connection:
        if store_kind == "mysql":
            if not connection.execute(text("SHOW VARIABLES LIKE 'innodb_snapshot_is%'")).all():
                pytest.skip("This server has no innodb_snapshot_isolation.")
            connection.execute(text("SET innodb_snapshot_isolation = ON"))
        schedule.refresh(connection=connection)
        execute(migrated_url, "UPDATE taskq_schedules SET version = version + 1")
        with pytest.raises(Exception, match="again, or use the isolation level READ COMMITTED"):
            schedule.disable(connection=connection)
        connection.rollback()
        schedule.disable(connection=connection)
        connection.commit()
    assert schedule.refresh().state == "disabled"


@pytest.mark.parametrize(
    ("url", "hidden", "chosen"),
    [
        ("postgresql://h/d", "psycopg", "psycopg2"),
        ("postgresql+asyncpg://h/d", "psycopg", "psycopg2"),
        ("mysql://h/d", "pymysql", "mysqldb"),
    ],
)
def test_a_url_with_no_driver_takes_the_installed_one(url, hidden, chosen, monkeypatch):
    services.require_driver(chosen)
    monkeypatch.setitem(sys.modules, hidden, None)
    assert parse_url(url).get_driver_name() == chosen


def test_a_project_on_psycopg2_is_not_told_to_install_psycopg(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(ConfigurationError, match="'postgresql://' to use psycopg2") as raised:
        _ = Database(parse_url("postgresql+psycopg://h/d")).engine
    assert "Install" not in str(raised.value)
    monkeypatch.setitem(sys.modules, "psycopg2", None)
    with pytest.raises(ConfigurationError, match=r"Install psycopg\[binary\] or psycopg2-binary"):
        _ = Database(parse_url("postgresql://h/d")).engine


@pytest.mark.parametrize("scheme", ["postgresql+pg8000", "mysql+mysqlconnector"])
def test_an_untested_driver_is_refused_by_name(app, scheme):
    words = f"'{scheme.partition('+')[2]}', which the store is not tested on"
    with pytest.raises(ConfigurationError, match=words):
        parse_url(f"{scheme}://h/d")
    with pytest.raises(InvalidInput, match=words):
        list_scheduled(connection=create_mock_engine(f"{scheme}://", print))
