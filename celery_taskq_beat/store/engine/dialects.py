"""Where the databases differ."""

import math
import sqlite3
from collections.abc import Callable, Mapping
from datetime import timedelta
from importlib import import_module
from typing import Any, TypeVar, cast

from sqlalchemy import (
    JSON,
    ColumnElement,
    Engine,
    Executable,
    Insert,
    Integer,
    Table,
    and_,
    any_,
    bindparam,
    event,
    func,
    literal_column,
    or_,
    text,
    tuple_,
)

from celery_taskq_beat.store.columns import MYSQL, Instant
from celery_taskq_beat.store.engine.arrays import array_for

# A server ends a transaction that has been silent this long, which frees a frozen process's rows.
# Beats and workers, which wait briefly themselves, get the short limit. A busy caller gets more.
FROZEN_SECONDS = 3
CALLER_SECONDS = 30
_COUNT_MATCHED_ROWS = 2  # MySQL's CLIENT_FOUND_ROWS. Otherwise it counts only rows that changed.


def _silence(timeout: float) -> int:
    return FROZEN_SECONDS if timeout < CALLER_SECONDS else CALLER_SECONDS


def _server_limit(timeout: float) -> float:
    """The server gives up on a statement before we do.

    Hanging up does not end a statement that waits for a lock: it would keep its connection, and
    commit once the lock is free.
    """
    return 0.8 * timeout


def _milliseconds(timeout: float) -> int:
    return math.ceil(1000 * _server_limit(timeout))


def _lock_seconds(timeout: float) -> int:
    """MySQL counts waits for locks in whole seconds."""
    return max(1, math.floor(_server_limit(timeout)))


Statement = TypeVar("Statement")
Changes = Callable[[Any], Mapping[str, Any]]


class Dialect:
    """SQLite's ways, which the servers amend."""

    name = "sqlite"
    migration_lock: str | None = None
    migration_unlock: str | None = None
    quick_compression: str | None = None  # a statement that holds for the transaction
    unfit_encoding: str | None = None  # a query for the database's, unless it holds all text
    plans_by_transaction = False  # whether `begin` also steers the planner
    has_arrays = False
    has_returning = True
    table_exists = "SELECT 1 FROM sqlite_master WHERE name = :name AND :schema IS NULL"

    def connect_args(self, timeout: float) -> dict[str, Any]:
        """Defaults, which the URL and `taskq_engine_options` may change."""
        return {"timeout": timeout, "check_same_thread": False}

    def begin(self, timeout: float = CALLER_SECONDS) -> str:
        return "BEGIN IMMEDIATE"

    def prepare(self, engine: Engine, timeout: float) -> None:
        """Sets up each new connection, whatever the settings say."""

        @event.listens_for(engine, "connect", insert=True)
        def set_up(connection: Any, _record: object) -> None:
            # From Python 3.12, commit() does nothing if this is True, and nothing else commits if
            # it is False.
            if hasattr(connection, "autocommit"):
                connection.autocommit = True  # which ends an open transaction
                connection.autocommit = vars(sqlite3)["LEGACY_TRANSACTION_CONTROL"]

    def clock(self, offset: timedelta) -> ColumnElement[Any] | None:
        """The server's time plus an offset, or `None` where there is no server."""
        return None

    def as_instant(self, parameter: ColumnElement[Any]) -> ColumnElement[Any]:
        """A bound time that can be selected too."""
        return parameter

    def among(self, column: ColumnElement[Any], parameter: str) -> ColumnElement[bool]:
        """`column` is one of the list that is bound to `parameter`."""
        return column.in_(bindparam(parameter, expanding=True))

    def delete_among(self, table: Table, name: str, schema: str | None) -> Executable:
        """Deletes the rows whose column `name` is one of the list that is bound to `keys`."""
        return table.delete().where(self.among(table.c[name], "keys"))

    def after(self, first: Any, second: Any) -> ColumnElement[bool]:
        """The two columns sort after the values bound to `after_first` and `after_second`."""
        return tuple_(first, second) > tuple_(*_position(first, second))

    def upsert(self, table: Table, key: list[str], changes: Changes | None = None) -> Insert:
        """An insert that changes a conflicting row, or leaves it alone.

        `changes` is given the columns of the proposed row.
        """
        insert: Any = import_module(f"sqlalchemy.dialects.{self.name}").insert(table)
        if changes is None:
            insert = insert.on_conflict_do_nothing(index_elements=key)
        else:
            insert = insert.on_conflict_do_update(index_elements=key, set_=changes(insert.excluded))
        return insert  # type: ignore[no-any-return]


class PostgreSQL(Dialect):
    name = "postgresql"
    migration_lock = "SELECT 1 FROM pg_advisory_xact_lock(hashtext('taskq_migrations'))"
    # The default method takes two thirds of the time of a fire with a large payload.
    quick_compression = (
        "SELECT set_config(name, 'lz4', true) FROM pg_settings"
        " WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)"
    )
    unfit_encoding = "SELECT NULLIF(current_setting('server_encoding'), 'UTF8')"
    plans_by_transaction = has_arrays = True
    table_exists = (
        "SELECT 1 WHERE to_regclass(concat_ws('.', quote_ident(CAST(:schema AS text)),"
        " CAST(:name AS text))) IS NOT NULL"
    )

    def begin(self, timeout: float = CALLER_SECONDS) -> str:
        # Settings are local to the transaction, because PgBouncer shares sessions.
        return (
            "BEGIN ISOLATION LEVEL READ COMMITTED;"
            f" SET LOCAL idle_in_transaction_session_timeout = '{_silence(timeout)}s';"
            f" SET LOCAL statement_timeout = {_milliseconds(timeout)};"
            # Statistics always lag behind a queue. Going by them, each page of a burst would sort
            # all that is due.
            " SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;"
            " SET LOCAL jit = off"
        )

    def connect_args(self, timeout: float) -> dict[str, Any]:
        return {"connect_timeout": math.ceil(min(timeout, 5))}

    def prepare(self, engine: Engine, timeout: float) -> None:
        @event.listens_for(engine, "do_connect")
        def set_encoding(_dialect: object, _record: object, _args: object, given: Any) -> None:
            given["client_encoding"] = "utf8"

        driver = import_module(f"celery_taskq_beat.store.engine.timed_{engine.driver}")
        driver.prepare(engine, timeout, _milliseconds(timeout))

    def clock(self, offset: timedelta) -> ColumnElement[Any]:
        shift = f" + interval '{offset.total_seconds():f} seconds'" if offset else ""
        return literal_column(f"(statement_timestamp(){shift})", Instant)

    def among(self, column: ColumnElement[Any], parameter: str) -> ColumnElement[bool]:
        return column == any_(array_for(column, parameter))


class MySQL(Dialect):
    name = "mysql"
    migration_lock = "SELECT GET_LOCK(LEFT(CONCAT_WS('.', 'taskq', DATABASE()), 64), 20)"
    migration_unlock = "SELECT RELEASE_LOCK(LEFT(CONCAT_WS('.', 'taskq', DATABASE()), 64))"
    has_returning = False
    table_exists = (
        "SELECT 1 FROM information_schema.tables"
        " WHERE table_name = :name AND table_schema = COALESCE(:schema, DATABASE())"
    )

    def begin(self, timeout: float = CALLER_SECONDS) -> str:
        return "START TRANSACTION"

    def connect_args(self, timeout: float) -> dict[str, Any]:
        seconds = max(math.ceil(timeout), _lock_seconds(timeout) + 1)
        return {
            "connect_timeout": min(seconds, 5),
            "read_timeout": seconds,
            "write_timeout": seconds,
        }

    def prepare(self, engine: Engine, timeout: float) -> None:
        seconds, lock_seconds = _silence(timeout), _lock_seconds(timeout)

        @event.listens_for(engine, "do_connect")
        def set_arguments(_dialect: object, _record: object, _args: object, given: Any) -> None:
            given["charset"] = "utf8mb4"
            given["client_flag"] = given.get("client_flag", 0) | _COUNT_MATCHED_ROWS

        @event.listens_for(engine, "connect")
        def set_up(connection: Any, _record: object) -> None:
            if "mariadb" in connection.get_server_info().lower():
                limits = f"idle_transaction_timeout = {seconds}"
                limits += f", max_statement_time = {_server_limit(timeout):f}"
            else:
                # MySQL has no limit for silent transactions alone, so its idle sessions end too.
                # Its limit on statements holds for reads only.
                limits = f"wait_timeout = {seconds}, max_execution_time = {_milliseconds(timeout)}"
            with connection.cursor() as cursor:
                cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
                cursor.execute(
                    f"SET SESSION {limits},"
                    f" net_read_timeout = {seconds}, net_write_timeout = {seconds},"
                    f" innodb_lock_wait_timeout = {lock_seconds},"
                    f" lock_wait_timeout = {lock_seconds},"
                    # With CHAIN, a commit would open a transaction that nothing commits.
                    " completion_type = 'NO_CHAIN', autocommit = 1"
                )

    def clock(self, offset: timedelta) -> ColumnElement[Any]:
        shift = f" + INTERVAL {offset // timedelta(microseconds=1)} MICROSECOND" if offset else ""
        return literal_column(f"(UTC_TIMESTAMP(6){shift})", Instant)

    def as_instant(self, parameter: ColumnElement[Any]) -> ColumnElement[Any]:
        return func.timestamp(parameter, type_=Instant)

    def delete_among(self, table: Table, name: str, schema: str | None) -> Executable:
        if not (table.c[name].primary_key and isinstance(table.c[name].type, Integer)):
            return super().delete_among(table, name, schema)
        # A join finds each row by its key. A range would also wait for a locked neighbour, and
        # deadlock with a caller who is moving one of these rows.
        target = ".".join(f"`{part.replace('`', '``')}`" for part in (schema, table.name) if part)
        delete = text(
            f"DELETE {target}"
            " FROM JSON_TABLE(:keys, '$[*]' COLUMNS (gone BIGINT PATH '$')) AS given"
            f" STRAIGHT_JOIN {target} FORCE INDEX (PRIMARY) ON {target}.{name} = given.gone"
        )
        return delete.bindparams(bindparam("keys", type_=JSON))

    def after(self, first: Any, second: Any) -> ColumnElement[bool]:
        # A row comparison would not become an index range here.
        at_first, at_second = _position(first, second)
        return or_(first > at_first, and_(first == at_first, second > at_second))

    def upsert(self, table: Table, key: list[str], changes: Changes | None = None) -> Insert:
        from sqlalchemy.dialects.mysql import insert

        statement = insert(table)
        unchanged = {key[0]: table.c[key[0]]}
        return statement.on_duplicate_key_update(
            dict(changes(statement.inserted)) if changes else unchanged
        )


def by_index(statement: Statement, table: Table, index: str = "PRIMARY") -> Statement:
    """Keeps MySQL from scanning, as it would where a table is small or its statistics lag.

    Under REPEATABLE READ, a scan also locks all that it meets.
    """
    hinted: Any = statement
    for name in MYSQL:
        hinted = hinted.with_hint(
            text=f"FORCE INDEX ({index})", selectable=table, dialect_name=name
        )
    return cast(Statement, hinted)


def _position(first: Any, second: Any) -> tuple[Any, Any]:
    return bindparam("after_first", type_=first.type), bindparam("after_second", type_=second.type)


DIALECTS: dict[str, Dialect] = {"sqlite": Dialect(), "postgresql": PostgreSQL()}
DIALECTS["mysql"] = DIALECTS["mariadb"] = MySQL()
