"""A worker loses its broker while a task runs, and another one gets the message again."""

from contextlib import closing

import psutil
import pytest

from tests.support.waiting import wait_until
from tests.support.worker_site import Site

pytestmark = pytest.mark.parametrize(("store_kind", "broker_kind"), [("postgresql", "rabbitmq")])

SOURCE = """
from datetime import timedelta

from celery_taskq_beat.worker import keeper

keeper.RUN_RENEWAL = timedelta(seconds=1)
lookout.CALM_SECONDS = 6
"""


@pytest.fixture
def store_proxy(proxy_to, migrated_url):
    return proxy_to(migrated_url)


@pytest.fixture
def broker_proxy(proxy_to, broker):
    return proxy_to(broker.url)


@pytest.fixture
def site(project, broker, migrated_url, store_proxy):
    options = {"source": SOURCE, "taskq_url": store_proxy.url}
    with closing(Site(project, broker, migrated_url, **options)) as site:
        yield site


@pytest.fixture
def first_worker(site, broker_proxy):
    env = {"CELERY_BROKER_URL": broker_proxy.url}
    return site.project.worker(pool="prefork", concurrency=1, env=env)


def test_a_run_without_the_store_is_not_repeated_as_the_store_returns(
    site, first_worker, store_proxy, broker_proxy
):
    store_proxy.refuse()
    site.started(fire := site.fire("gated", "gate"))
    other = site.project.worker(pool="threads")

    first_worker.freeze()  # It is slower than the broker to act on the store's return.
    store_proxy.resume()
    broker_proxy.refuse()
    other.wait_for_log(f"[{fire.task_id}] received")
    site.wait_for(site.fire("add"), "succeeded")
    first_worker.thaw()
    site.wait_for(fire, "running")
    site.open("gate")
    broker_proxy.resume()

    site.wait_for_drops(fire.task_id)
    assert (site.row(fire).state, len(site.runs_of(fire))) == ("succeeded", 1)


def test_a_task_that_starts_just_as_the_broker_goes_is_still_reported(
    site, first_worker, store_proxy, broker_proxy
):
    site.wait_for(site.fire("add"), "succeeded")
    [pool_process] = psutil.Process(first_worker.pid).children()
    pool_process.suspend()
    store_proxy.refuse()
    fire = site.fire("gated", "gate")
    first_worker.wait_for_log(f"[{fire.task_id}] received")
    # By the time that it has the next message, the pool has written out this one.
    first_worker.wait_for_log(f"[{site.fire('add').task_id}] received")
    broker_proxy.refuse()
    wait_until(lambda: "Cannot connect to" in first_worker.log, "Celery to give up on the job")
    pool_process.resume()
    site.started(fire)
    store_proxy.resume()

    site.wait_for(fire, "running", timeout=20)
    site.open("gate")
    broker_proxy.resume()
    site.wait_for_drops(fire.task_id)
    assert (site.row(fire).state, len(site.runs_of(fire))) == ("succeeded", 1)


def test_a_message_that_never_started_runs_once_after_the_wait(site, first_worker, broker_proxy):
    site.started(site.fire("gated", "gate"))
    fire = site.fire("add")
    first_worker.wait_for_log(f"[{fire.task_id}] received")
    broker_proxy.cut()
    wait_until(lambda: first_worker.log.count(f"[{fire.task_id}] received") > 1, "a redelivery")
    site.open("gate")

    site.wait_for(fire, "succeeded")
    assert len(site.runs_of(fire)) == 1
