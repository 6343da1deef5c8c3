"""Scratch databases, and plain SQL on them.

with scratch_database("postgresql") as url:
    migrate(url)
    execute(url, "SELECT count(*) FROM taskq_fires")
"""

import secrets
from contextlib import closing, contextmanager, suppress

from sqlalchemy import NullPool, create_engine, make_url, text
from sqlalchemy.exc import DBAPIError

from celery_taskq_beat.store import schema, tables
from celery_taskq_beat.store.engine.database import Database, parse_url
from tests.support import services

DATABASES = ("sqlite", "postgresql", "mysql")
SECOND_DRIVERS = {"postgresql": "psycopg2", "mysql": "mysqldb"}


def through_second_driver(kind, url):
    services.require_driver(SECOND_DRIVERS[kind])
    return f"{kind}+{SECOND_DRIVERS[kind]}://{url.partition('://')[2]}"


def has_second_driver(kind):
    """Not if the tests use that one anyway, as where psycopg2 is the only one installed."""
    return (
        kind in SECOND_DRIVERS
        and parse_url(services.url_of(kind)).get_driver_name() != SECOND_DRIVERS[kind]
    )


def plain_engine(url, **options):
    """An engine such as a user would make, with no pool to dispose of."""
    parsed = parse_url(url)
    if parsed.get_driver_name() == "psycopg":
        options.setdefault("connect_args", {"prepare_threshold": None})  # for PgBouncer
    return create_engine(parsed, poolclass=NullPool, **options)


def execute(url, statement, parameters=None):
    """Runs and commits SQL text or a SQLAlchemy statement. Returns its rows, if it has any."""
    statement = text(statement) if isinstance(statement, str) else statement
    with plain_engine(url, isolation_level="AUTOCOMMIT").connect() as connection:
        result = connection.execute(statement, parameters)
        return result.all() if result.returns_rows else None


def ping(url):
    execute(url, "SELECT 1")


@contextmanager
def scratch_database(kind):
    """The URL of a new, empty database on the shared PostgreSQL or MySQL server."""
    name = f"taskq_test_{secrets.token_hex(6)}"
    url = make_url(services.require(kind)).set(database=name)
    execute(services.admin_url_of(kind), f"CREATE DATABASE {name}")
    try:
        yield url.render_as_string(hide_password=False)
    finally:
        drop_database(kind, name)


def drop_database(kind, name):
    """Ends its sessions too."""
    admin_url, force = services.admin_url_of(kind), "" if kind == "mysql" else " WITH (FORCE)"
    if kind == "mysql":
        _end_mysql_sessions(admin_url, name)
    execute(admin_url, f"DROP DATABASE IF EXISTS {name}{force}")


def _end_mysql_sessions(admin_url, name):
    """A transaction left open would hold up the drop."""
    sessions = "SELECT id FROM information_schema.processlist WHERE db = :name"
    for (session,) in execute(admin_url, sessions, {"name": name}):
        with suppress(DBAPIError):  # It has ended by itself.
            execute(admin_url, f"KILL {session}")


def opened(url, **options):
    return closing(Database(parse_url(url), **options))


def migrate(url):
    with opened(url) as database:
        schema.migrate(database)


class ReusedStore:
    """A migrated database that `clear()` takes back to how the migrations left it."""

    def __init__(self, url):
        self.url = url
        migrate(url)
        self._engine = plain_engine(url)
        self._store_row = execute(url, tables.store.select())[0]._asdict()

    def clear(self):
        with self._engine.begin() as connection:
            for table in tables.metadata.sorted_tables:
                connection.execute(table.delete())
            connection.execute(tables.store.insert(), self._store_row)
