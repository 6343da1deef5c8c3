"""Where the shared servers are. `require("redis")` gives the URL, or skips the test.

Each URL comes from TASKQ_TEST_<NAME>_URL. Behind PgBouncer, TASKQ_TEST_POSTGRES_ADMIN_URL names
the server itself, for creating and dropping databases. With CI set, nothing skips: it fails.
"""

import os
import socket
from functools import cache
from importlib.util import find_spec
from urllib.parse import urlsplit

import pytest

from celery_taskq_beat.store.engine.drivers import DRIVERS

_DEFAULTS = {
    "postgresql": ("TASKQ_TEST_POSTGRES_URL", "postgresql://127.0.0.1:5432/postgres"),
    "mysql": ("TASKQ_TEST_MYSQL_URL", "mysql://root@127.0.0.1:3306/"),
    "redis": ("TASKQ_TEST_REDIS_URL", "redis://127.0.0.1:6379/0"),
    "rabbitmq": ("TASKQ_TEST_RABBITMQ_URL", "amqp://guest:guest@127.0.0.1:5672//"),
}


def url_of(service):
    variable, default = _DEFAULTS[service]
    return os.environ.get(variable) or default


def admin_url_of(service):
    direct = os.environ.get("TASKQ_TEST_POSTGRES_ADMIN_URL") if service == "postgresql" else None
    return direct or url_of(service)


def is_behind_a_pooler(service):
    return service == "postgresql" and admin_url_of(service) != url_of(service)


def address_of(url):
    parts = urlsplit(url)
    usual_ports = {"post": 5432, "mysq": 3306, "mari": 3306, "redi": 6379, "amqp": 5672}
    return parts.hostname or "127.0.0.1", parts.port or usual_ports[parts.scheme[:4]]


def is_listening(address):
    try:
        socket.create_connection(address, timeout=5).close()
    except OSError:
        return False
    return True


def missing(reason):
    """Skips the test, or fails it in CI."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def require(service):
    if problem := _problem(service):
        missing(f"{problem} Start it, or set {_DEFAULTS[service][0]}.")
    return url_of(service)


def require_driver(name):
    """Takes SQLAlchemy's name for it."""
    driver = (DRIVERS["postgresql"] | DRIVERS["mysql"])[name]
    if not find_spec(driver.module):
        missing(f"{driver.package} is not installed.")


@cache
def _problem(service):
    from tests.support import brokers, databases

    url = url_of(service)
    host, port = address_of(url)
    if not is_listening((host, port)):
        return f"No {service} at {host}:{port}."
    try:
        (brokers if service in brokers.BROKERS else databases).ping(url)
    except Exception as error:
        return f"The {service} at {host}:{port} refuses the tests ({type(error).__name__})."
    return None
