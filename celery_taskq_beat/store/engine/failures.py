"""Tells what a driver's error means: an outage, a store that needs mending, or a fault of ours."""

import sqlite3
from typing import Any, Literal

from sqlalchemy import exc

from celery_taskq_beat.errors import (
    ConfigurationError,
    InternalError,
    StoreDamaged,
    StoreNotReady,
    StoreUnavailable,
    TaskqError,
    quoted,
)

Kind = Literal["outage", "fault", "missing table", "damage"]

# Where an error has no code, the driver itself raised it, and only its class tells.
_FAULT_CLASSES = (exc.ProgrammingError, exc.DataError, exc.IntegrityError, exc.NotSupportedError)
# Unsupported, cardinality, data, constraints, an aborted transaction, syntax and names, limits.
_POSTGRESQL_FAULTS = ("0A", "21", "22", "23", "25P02", "42", "54")
# MySQL's drivers raise these as OperationalError, as they do outages.
_MYSQL_FAULTS = {
    *(1052, 1054, 1060, 1066, 1109, 1176, 1247, 1305, 1630),  # unknown or ambiguous names
    *(1055, 1056, 1093, 1111, 1140, 1221, 1248, 1582, 1583, 3065),  # the statement's form
    *(1058, 1116, 1117, 1136, 1210, 1222, 1241, 1242),  # counts of columns, rows or arguments
    *(1253, 1267, 1270, 1271, 1273, 1300),  # character sets and collations
    *(1048, 1292, 1364, 1365, 1366, 1367, 1411, 1525, 1690, 3140, 3141, 3819, 4025),  # values
}
_SQLITE_KINDS: dict[int, Kind] = {
    sqlite3.SQLITE_ERROR: "fault",
    sqlite3.SQLITE_MISUSE: "fault",
    sqlite3.SQLITE_RANGE: "fault",
    sqlite3.SQLITE_CORRUPT: "damage",
    sqlite3.SQLITE_NOTADB: "damage",
}


def translate(error: exc.DBAPIError, database: str, where: str) -> TaskqError:
    """The error to raise for one on our own connection. `database` is the dialect's name."""
    # Later lines of a driver's message may quote the row, and so may MySQL's "near ...".
    cause = str(error.orig).strip().partition("\n")[0].partition(" to use near ")[0]
    kind = _kind(error, database)
    if kind == "damage":
        return StoreDamaged(
            f"The store at {where} is damaged: {cause}. Nothing was deleted. Restore it from a "
            "backup, or rescue it with sqlite3's `.recover`. To start with an empty store, move "
            "the file away, with its -wal and -shm files."
        )
    if kind == "missing table":
        return StoreNotReady(
            f"The store at {where} lacks a table: {cause}. Restore it from a backup, or, if the "
            "database was emptied on purpose, run `celery -A proj taskq migrate up`."
        )
    if kind == "outage":
        return StoreUnavailable(f"The store at {where} failed: {cause}")
    if "invalid dsn" in cause:
        return ConfigurationError(f"Mend taskq_url or taskq_engine_options: {cause}")
    return InternalError(
        f"The store at {where} is up, but a statement of celery-taskq-beat failed: {cause}. "
        "Unless its tables were changed by hand, this is a bug: please report it. "
        f"The statement: {quoted(' '.join((error.statement or '').split()), 200)}"
    )


def explain_stale_snapshot(error: Exception, database: str) -> None:
    """Adds the mend to an error on a caller's connection. It keeps its type for their retries."""
    original = getattr(error, "orig", None) or error.__cause__
    if original is not None and _code(original, database) in ("40001", 1020):
        mend = (
            "Beat or a worker has changed this row since your transaction took its snapshot. Run "
            "the whole transaction again, or use the isolation level READ COMMITTED."
        )
        if isinstance(error, exc.StatementError):
            error.add_detail(mend)
        else:
            error.args = (*error.args, mend)


def _kind(error: exc.DBAPIError, database: str) -> Kind:
    code = _code(error.orig, database)
    if database == "postgresql" and code:
        if code == "42P01" and 'relation "' in str(error.orig):  # not a bad FROM clause
            return "missing table"
        lacks_privilege = code == "42501"
        return "fault" if code.startswith(_POSTGRESQL_FAULTS) and not lacks_privilege else "outage"
    if database == "mysql":
        if code == 1146:
            return "missing table"
        if code in _MYSQL_FAULTS:
            return "fault"
    if database == "sqlite" and code:
        if str(error.orig).startswith("no such table"):
            return "missing table"
        if kind := _SQLITE_KINDS.get(code & 0xFF):  # The higher bits hold detail.
            return kind
    return "fault" if isinstance(error, _FAULT_CLASSES) else "outage"


def _code(original: Any, database: str) -> Any:
    if database == "postgresql":
        return getattr(original, "sqlstate", None) or getattr(original, "pgcode", None)
    if database == "sqlite":
        return getattr(original, "sqlite_errorcode", None)
    return next(iter(original.args), None)
