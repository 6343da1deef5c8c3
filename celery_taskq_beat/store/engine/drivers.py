"""The drivers that the store is tested on, and the choice between them."""

from importlib import import_module
from typing import NamedTuple

from sqlalchemy import URL

from celery_taskq_beat.errors import ConfigurationError, InvalidInput


class Driver(NamedTuple):
    module: str
    package: str  # as pip knows it


_MYSQL = {"pymysql": Driver("pymysql", "pymysql"), "mysqldb": Driver("MySQLdb", "mysqlclient")}
# By SQLAlchemy's names for them. Of those that are installed, the first is the default.
DRIVERS = {
    "postgresql": {
        "psycopg": Driver("psycopg", "psycopg[binary]"),
        "psycopg2": Driver("psycopg2", "psycopg2-binary"),
    },
    "mysql": _MYSQL,
    "mariadb": _MYSQL,
    "sqlite": {"pysqlite": Driver("sqlite3", "sqlite3")},
}
_TESTED_ASYNC = ("asyncpg", "aiosqlite", "asyncmy")  # SQLAlchemy calls async psycopg "psycopg"
_ASYNC = (*_TESTED_ASYNC, "psycopg_async", "aiomysql")


def choose(backend: str, named: str, setting: str) -> str:
    """The blocking driver for a URL that names this one, an async one, or none."""
    known = DRIVERS[backend]
    if not named or named in _ASYNC:
        return _installed(backend) or next(iter(known))
    if named not in known:
        spellings = " or ".join(f"'{backend}+{name}://'" for name in known)
        raise ConfigurationError(
            f"{setting} names the driver {named!r}, which the store is not tested on. Write "
            f"{spellings}, or '{backend}://' for the one that is installed."
        )
    return named


def require_tested(backend: str, driver: str) -> None:
    """For a caller's own connection, which may be async."""
    if backend not in DRIVERS:
        raise InvalidInput(f"connection is to {backend}. Give one to the store.")
    if driver not in DRIVERS[backend] and driver not in _TESTED_ASYNC:
        raise InvalidInput(
            f"connection uses the driver {driver!r}, which the store is not tested on. Give one "
            f"through {' or '.join(DRIVERS[backend])}, or leave connection out."
        )


def required_options(url: URL) -> dict[str, bool]:
    """Arguments of `create_engine` that the URL's driver needs, whatever the settings say."""
    # SQLAlchemy's look-up of hstore does not work in psycopg2's asynchronous mode, which we use.
    return {"use_native_hstore": False} if url.get_driver_name() == "psycopg2" else {}


def mend_for_missing(url: URL) -> str:
    """Never advises a second driver: Django would move to psycopg 3 as soon as it is there."""
    backend = url.get_backend_name()
    if present := _installed(backend):
        return f"Start the URL with '{backend}://' to use {present}, which is installed."
    packages = " or ".join(driver.package for driver in DRIVERS[backend].values())
    return f"Install {packages}."


def _installed(backend: str) -> str | None:
    for name, driver in DRIVERS[backend].items():
        try:
            import_module(driver.module)  # Finding it is not enough: psycopg may lack its libpq.
        except ImportError:
            continue
        return name
    return None
