"""Trouble with one fire, or with the store, must not spoil a worker for its other tasks."""

import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime

import pytest

from tests.support.marks import on_postgresql, on_redis
from tests.support.waiting import wait_until
from tests.support.worker_site import Site

BROKEN_BACKEND = """
from celery.backends.base import Backend

def refuse(*_, **__):
    raise RuntimeError("The result backend is down.")

Backend.mark_as_revoked = refuse
"""
LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


@pytest.fixture
def make_site(project, broker, migrated_url):
    with ExitStack() as stack:
        yield lambda **more: stack.enter_context(
            closing(Site(project, broker, migrated_url, **more))
        )


@on_redis
@on_postgresql
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_an_expiry_that_cannot_be_announced_takes_no_place_from_others(make_site, pool):
    site = make_site(source=BROKEN_BACKEND, worker_prefetch_multiplier=1)
    worker = site.project.worker(pool=pool, concurrency=1)
    site.wait_for(site.fire("add", options={"expires": LONG_AGO}), "expired")
    worker.wait_for_log("The result backend is down.")
    site.app.send_task("note")
    site.project.wait_for_runs(1, task="note", timeout=20)


@on_redis
@on_postgresql
def test_an_error_in_the_task_that_gets_a_fires_place_reaches_celery(make_site):
    site = make_site(source=BROKEN_BACKEND)
    worker = site.project.worker(pool="prefork", concurrency=1)
    site.started(site.fire("gated", "gate"))
    site.fire("add", options={"expires": LONG_AGO})
    plain = site.app.send_task("note", expires=1)
    expires_at = time.time() + 1
    worker.wait_for_log(f"[{plain.id}] received")
    wait_until(lambda: time.time() > expires_at, "the plain task to expire")
    site.open("gate")
    worker.wait_for_log("Unrecoverable error")


@on_redis
@on_postgresql
def test_fires_that_waited_for_the_store_keep_to_their_rate_limit(
    make_site, migrated_url, proxy_to
):
    proxy = proxy_to(migrated_url)
    site = make_site(taskq_url=proxy.url, task_annotations={"add": {"rate_limit": "2/s"}})
    worker = site.project.worker("--loglevel=DEBUG", pool="threads")
    proxy.refuse()
    fires = [site.fire("add") for _ in range(7)]
    worker.wait_for_log(f"[{fires[-1].task_id}] waits")
    proxy.resume()
    starts = [run.at for run in site.project.wait_for_runs(len(fires), task="add")]
    assert max(starts) - min(starts) > 2
