"""An entry of Django's `DATABASES`, as a URL."""

import sys
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from sqlalchemy import URL

from celery_taskq_beat.errors import ConfigurationError
from celery_taskq_beat.store.engine.database import masked

# Backends that wrap Django's own keep one of these words in their names.
_BACKENDS = {
    "postg": "postgresql",
    "psql": "postgresql",
    "mysql": "mysql",
    "sqlite": "sqlite",
    "spatialite": "sqlite",
}
# These tune Django's own use of a connection, and say nothing of how to reach the database.
_DJANGOS_OWN = {
    *("isolation_level", "pool", "server_side_binding", "cursor_factory", "prepare_threshold"),
    *("charset", "collation", "use_unicode", "conv", "autocommit"),
}
_SPELLINGS = {"passwd": "password", "db": "database", "dbname": "database"}


class DatabaseUrl:
    """It reads the entry each time, because Django's test runner changes the name there."""

    def __init__(self, database: Mapping[str, Any]) -> None:
        if not isinstance(database, Mapping) or "ENGINE" not in database:
            raise ConfigurationError(
                'database_url needs one entry of DATABASES, such as DATABASES["default"].'
            )
        self.database = database
        self.stand_in: str | None = None  # a file, for a test database that is in memory
        self._url()

    def __repr__(self) -> str:
        return masked(self._url())

    def render_as_string(self, hide_password: bool = True) -> str:
        return repr(self) if hide_password else self._url().render_as_string(hide_password=False)

    @property
    def is_in_memory(self) -> bool:
        name = str(self.database.get("NAME"))
        return name == ":memory:" or (name.startswith("file:") and "mode=memory" in name)

    def _url(self) -> URL:
        engine = self.database["ENGINE"]
        backend = next((name for word, name in _BACKENDS.items() if word in engine), None)
        if backend is None:
            raise ConfigurationError(
                f"The ENGINE {engine!r} is not known as PostgreSQL, MySQL or SQLite. "
                "Set CELERY_TASKQ_URL to a URL instead."
            )
        if backend != "sqlite":
            return _server_url(backend, self.database)
        if self.is_in_memory:
            return URL.create(backend, database=self.stand_in)
        name = str(self.database.get("NAME") or "")
        if name.startswith("file:"):
            raise ConfigurationError(f"The NAME {name!r} is a URI. Give the file's path.")
        return URL.create(backend, database=name)


def _server_url(backend: str, database: Mapping[str, Any]) -> URL:
    keys = {"database": "NAME", "user": "USER", "password": "PASSWORD", "port": "PORT"}
    given = {name: str(database[key]) for name, key in keys.items() if database.get(key)}
    if host := str(database.get("HOST") or ""):
        given["unix_socket" if backend == "mysql" and host.startswith("/") else "host"] = host
    options = _options(database.get("OPTIONS") or {})
    # As in Django, OPTIONS override the other keys on MySQL, and yield to them on PostgreSQL.
    given = given | options if backend == "mysql" else options | given
    if role := given.pop("assume_role", None):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        given["options"] = f"{given.get('options', '')} -c role={escaped}".strip()
    is_plain = not any(mark in given.get("host", "") + given.get("port", "") for mark in "/,@")
    host, port = (given.pop("host", ""), given.pop("port", "")) if is_plain else ("", "")
    if port and not port.strip().isdecimal():
        raise ConfigurationError(f"The PORT {port!r} is not a number. Give one, or leave it empty.")
    user = given.pop("user", None)
    return URL.create(
        "mysql+mysqldb" if backend == "mysql" and _has_mysqlclient() else backend,
        user,
        given.pop("password", None) if user else None,
        host or None,
        int(port) if port else None,
        given.pop("database", None),
        given,
    )


def _options(options: Mapping[str, Any]) -> dict[str, str]:
    flat = dict(options)
    if isinstance(flat.get("ssl"), Mapping):
        flat |= {f"ssl_{name}": value for name, value in flat.pop("ssl").items()}
    texts = {}
    for name, value in flat.items():
        is_off = value is False and name != "ssl_check_hostname"  # As text it would be true.
        if name in _DJANGOS_OWN or value is None or is_off:
            continue
        if name == "ssl" or not (isinstance(value, str | int) or hasattr(value, "__fspath__")):
            raise ConfigurationError(
                f"OPTIONS[{name!r}] is a {type(value).__name__}, which a URL cannot hold. Set "
                "CELERY_TASKQ_URL to a URL, and give this in CELERY_TASKQ_ENGINE_OPTIONS, under "
                "'connect_args'."
            )
        texts[_SPELLINGS.get(name, name)] = str(value)
    return texts


def _has_mysqlclient() -> bool:
    """The store uses Django's driver, since the two differ over sockets and TLS options."""
    if loaded := sys.modules.get("MySQLdb"):
        return loaded.__name__ == "MySQLdb"
    return find_spec("MySQLdb") is not None
