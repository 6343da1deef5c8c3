"""A worker loses its broker while a task runs, and another one gets the message again."""

from contextlib import closing
from datetime import timedelta

import psutil
import pytest

from tests.support.waiting import wait_until
from tests.support.worker_site import Site

pytestmark = pytest.mark.parametrize(("store_kind", "broker_kind"), [("postgresql", "rabbitmq")])

SOURCE = """
from datetime import timedelta

from celery import bootsteps

from celery_taskq_beat.rules import runs
from celery_taskq_beat.worker import keeper

keeper.RUN_RENEWAL = timedelta(seconds=1)
runs.RUN_LEASE = timedelta(seconds=10)
lookout.CALM_SECONDS = 6

class LoseTheBrokerAgain(bootsteps.StartStopStep):
    requires = ["celery.worker.consumer.tasks:Tasks"]

    def start(self, consumer):
        if Path("again").exists():
            Path("again").unlink()
            raise ConnectionError

app.steps["consumer"].add(LoseTheBrokerAgain)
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


def start_as_the_broker_goes(site, worker, broker_proxy, meanwhile=lambda: None):
    """Gives a running fire of which Celery has not heard that it was accepted, and its process."""
    site.wait_for(site.fire("add"), "succeeded")
    [pool_process] = psutil.Process(worker.pid).children()
    pool_process.suspend()
    meanwhile()
    fire = site.fire("gated", "gate")
    # By the time that it has the next message, the pool has written out this one.
    worker.wait_for_log(f"[{site.fire('add').task_id}] received")
    broker_proxy.refuse()
    worker.wait_for_log("Cannot connect to")
    pool_process.resume()
    site.started(fire)
    return fire, pool_process


def test_a_task_that_starts_just_as_the_broker_goes_is_still_reported(
    site, first_worker, store_proxy, broker_proxy
):
    fire, _ = start_as_the_broker_goes(site, first_worker, broker_proxy, store_proxy.refuse)
    store_proxy.resume()

    site.wait_for(fire, "running")
    site.open("gate")
    broker_proxy.resume()
    site.wait_for_drops(fire.task_id)
    site.wait_for(fire, "succeeded")
    assert len(site.runs_of(fire)) == 1


def test_such_a_task_runs_again_if_its_process_dies_unheard(site, first_worker, broker_proxy):
    fire, pool_process = start_as_the_broker_goes(site, first_worker, broker_proxy)
    pool_process.kill()
    site.open("gate")
    site.open("again")
    broker_proxy.resume()

    site.wait_for(fire, "succeeded")
    assert len(site.runs_of(fire)) == 2


def test_a_copy_that_waited_for_the_pool_is_judged_when_its_turn_comes(site, broker, store_proxy):
    other_queue = broker.queue("other")
    site.project.worker("-Q", other_queue, pool="prefork", concurrency=1, wait=False)
    second = site.project.worker(pool="prefork", concurrency=1, wait=False)
    site.started(site.fire("gated", "first is free", options={"queue": other_queue}))
    busy = site.fire("gated", "second is free")
    site.started(busy)
    fire = site.send(site.add("gated", "gate"), 1, queue=other_queue)
    site.send(fire, 2)
    second.wait_for_log(f"[{fire.task_id}] received")
    long_enough = site.row(busy).seen_at + timedelta(seconds=9)
    wait_until(lambda: site.row(busy).seen_at > long_enough, "the copy's hold to end")

    store_proxy.refuse()
    site.open("first is free")
    site.started(fire)
    second.wait_for_log("may be repeats wait")  # Its next look comes within half a second.
    store_proxy.resume()
    site.open("second is free")

    site.wait_for_drops(fire.task_id)
    assert len(site.runs_of(fire)) == 1


def test_a_message_that_never_started_runs_once_after_the_wait(site, first_worker, broker_proxy):
    site.started(site.fire("gated", "gate"))
    fire = site.fire("add")
    first_worker.wait_for_log(f"[{fire.task_id}] received")
    broker_proxy.cut()
    wait_until(lambda: first_worker.log.count(f"[{fire.task_id}] received") > 1, "a redelivery")
    site.open("gate")

    site.wait_for(fire, "succeeded")
    assert len(site.runs_of(fire)) == 1
