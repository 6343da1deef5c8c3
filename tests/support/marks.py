"""Marks that run a test on one database or broker, where it would otherwise run on each."""

import pytest

on_sqlite = pytest.mark.parametrize("store_kind", ["sqlite"])
on_postgresql = pytest.mark.parametrize("store_kind", ["postgresql"])
on_mysql = pytest.mark.parametrize("store_kind", ["mysql"])
on_redis = pytest.mark.parametrize("broker_kind", ["redis"])
on_rabbitmq = pytest.mark.parametrize("broker_kind", ["rabbitmq"])
