"""Marks that run a test on one database or broker instead of each, or on some stacks only."""

import celery
import pytest

from tests.support import services

on_sqlite = pytest.mark.parametrize("store_kind", ["sqlite"])
on_postgresql = pytest.mark.parametrize("store_kind", ["postgresql"])
on_mysql = pytest.mark.parametrize("store_kind", ["mysql"])
on_servers = pytest.mark.parametrize("store_kind", ["postgresql", "mysql"])
on_redis = pytest.mark.parametrize("broker_kind", ["redis"])
on_rabbitmq = pytest.mark.parametrize("broker_kind", ["rabbitmq"])
without_a_pooler = pytest.mark.skipif(
    services.is_behind_a_pooler("postgresql"), reason="A pooler shares and hides the sessions."
)


def needs_celery(major, minor, reason):
    """Skips the test on an older Celery. `reason` says what that one lacks."""
    is_older = celery.VERSION[:2] < (major, minor)
    return pytest.mark.skipif(is_older, reason=f"Before {major}.{minor}, {reason}.")
