"""What becomes of a fire that was sent and has not started, with real beats, workers and brokers.

Rounds last half a second here, in place of five.
"""

import signal
import socket
import time
from contextlib import suppress

import pytest
import redis
from amqp.exceptions import NotFound
from kombu import Connection

from celery_taskq_beat import (
    Actor,
    get_fire,
    list_fires,
    resend,
    schedule_once,
)
from celery_taskq_beat.rules import healing
from celery_taskq_beat.store import consumers
from tests.support.brokers import ScratchBroker
from tests.support.deployment import Deployment
from tests.support.marks import on_rabbitmq
from tests.support.waiting import wait_until

ROUND = 0.5
SOURCE = f"""
import os, time
from datetime import timedelta
from celery_taskq_beat.rules import healing

healing.ROUND = timedelta(seconds={ROUND})
if os.environ.get("UNGUARDED"):
    app.conf.taskq_guard = False
if os.environ.get("REPORTS_SLOWLY"):
    from celery_taskq_beat.store import consumers

    report = consumers.report
    consumers.report = lambda *given: time.sleep(1) or report(*given)
if os.environ.get("CRASHES"):
    from kombu.transport.virtual import Transport

    Transport._deliver = lambda *_: 1 / 0  # after Redis has given up the message

@app.task(name="wait_for")
def wait_for(gate):
    record()
    while not os.path.exists(gate):
        time.sleep(0.05)

@app.task(name="retry_into", bind=True)
def retry_into(self, gate):
    record()
    while not os.path.exists(gate):
        time.sleep(0.05)
    raise self.retry(countdown=0)
"""

pytestmark = pytest.mark.parametrize("store_kind", ["postgresql"])


@pytest.fixture
def site(project, app, broker, migrated_url):
    return Deployment(project, app, broker, migrated_url, SOURCE, taskq_tick_interval=0.1)


@pytest.fixture
def forgetful(own_server):
    return own_server("redis")


@pytest.fixture
def frail_site(project, app, forgetful, migrated_url):
    """On a Redis of its own, with no persistence."""
    broker = ScratchBroker(forgetful.url)
    site = Deployment(project, app, broker, migrated_url, SOURCE, taskq_tick_interval=0.1)
    site.broker = broker
    return site


def send(site, *keys, task="note"):
    """One-offs with these idempotency keys, once beat has sent them."""
    for key in keys:
        schedule_once(site.app.signature(task), key, run_in=0, run_key=key, idempotency_key=key)
    wait_until(lambda: all(state not in (None, "unsent") for state in states(*keys)), "the sends")


def fire(key):
    return next(list_fires(run_key=key), None)


def states(*keys):
    return [found and found.state for found in map(fire, keys)]


def wait_for_state(state, *keys):
    wait_until(lambda: set(states(*keys)) == {state}, f"{keys} to be {state}", interval=0.2)


def ran(site):
    return sorted(run.args[0] for run in site.project.runs())


def nothing(key):
    pass


def flush(server):
    with redis.Redis.from_url(server.url) as client:
        client.flushall()


def polling_clients(server):
    """The connections on which a worker is waiting for a message."""
    with redis.Redis.from_url(server.url) as client:
        return {each["id"] for each in client.client_list() if "b" in each["flags"]}


def after_a_purge_elsewhere(site, broker):
    """Returns once beat has had the rounds that it takes to reach a verdict, twice over."""
    for key in ("witness-1", "witness-2"):
        witness = site.app.signature("note", queue=broker.queue("witness"))
        schedule_once(witness, key, run_in=0, run_key=key)
        wait_for_state("sent", key)
        broker.purge("witness")
        wait_for_state("lost", key)


def test_what_a_restarted_redis_forgot_runs_once_by_itself(frail_site, forgetful):
    site, keys = frail_site, [f"bill-{number:02}" for number in range(20)]
    actor = site.app.task(name="note", base=Actor, shared=False)(nothing)
    site.start(beats=2)
    send(site, *keys)
    call = actor.delay("call")
    forgetful.kill()
    forgetful.start()
    site.start(workers=1)

    wait_for_state("succeeded", *keys)
    wait_until(lambda: get_fire(call.id).state == "succeeded", "the call")
    assert ran(site) == [*keys, "call"]
    assert {run.id for run in site.project.runs()} == {each.task_id for each in list_fires()}
    assert {each.copy for each in list_fires()} == {2}


def test_after_a_failover_to_a_stale_replica_only_the_missing_go_again(frail_site, forgetful):
    site = frail_site
    site.start(beats=1)
    send(site, "kept")
    with redis.Redis.from_url(forgetful.url) as client:
        client.save()
    send(site, "missing")
    forgetful.kill()
    forgetful.start()
    send(site, "later")
    site.start(workers=1)

    wait_for_state("succeeded", "kept", "missing", "later")
    assert [fire(key).copy for key in ("kept", "missing", "later")] == [1, 2, 1]
    assert ran(site) == ["kept", "later", "missing"]


@on_rabbitmq
@pytest.mark.parametrize(("is_wiped", "state"), [(True, "succeeded"), (False, "lost")])
def test_a_wiped_rabbitmq_is_told_from_a_deleted_queue(site, broker, is_wiped, state):
    [beat] = site.start(beats=1)
    send(site, "a")
    witness = f"{broker.queue()}.taskq.{socket.gethostname()}.{beat.pid}"
    with Connection(broker.url) as connection:
        channel = connection.default_channel

        def has_witness():
            with suppress(NotFound):
                return channel.queue_declare(witness, passive=True)

        wait_until(has_witness, "beat's own queue")
        for queue in [witness] * is_wiped + [broker.queue()]:
            channel.queue_delete(queue)
    site.start(workers=1)

    wait_for_state(state, "a")
    assert ran(site) == ["a"] * is_wiped


def test_what_a_dead_worker_had_prefetched_runs_elsewhere(site, broker):
    _, worker = site.start(beats=1, workers=1, pool="prefork", concurrency=1)
    send(site, "running", task="wait_for")
    site.project.wait_for_runs(1)
    send(site, "a", "b")
    wait_until(lambda: not broker.size(), "the prefetch")
    worker.kill()
    site.start(workers=1)

    wait_for_state("succeeded", "a", "b")
    assert ran(site) == ["a", "b", "running"]


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_what_a_crashing_worker_dropped_runs_elsewhere(frail_site, pool):
    site = frail_site
    _, worker = site.start(beats=1, workers=1, pool=pool, env={"CRASHES": "1"})
    send(site, "a")
    worker.wait_for_log("Unrecoverable error").wait()
    site.start(workers=1)

    wait_for_state("succeeded", "a")
    assert (fire("a").copy, ran(site)) == (2, ["a"])


def test_a_purge_after_an_orderly_stop_is_respected(frail_site):
    site = frail_site
    _, worker = site.start(beats=1, workers=1)
    worker.terminate()
    send(site, "a")
    site.broker.purge()
    site.start(workers=1)

    wait_for_state("lost", "a")
    assert (fire("a").copy, ran(site)) == (1, [])


def test_a_worker_is_on_record_before_it_takes_a_message(site, database):
    site.project.worker(env={"REPORTS_SLOWLY": "1"}).kill()
    with database.connect() as link:
        assert len(consumers.known(link)) == 1


@pytest.mark.parametrize(("pool", "count"), [("prefork", 2), ("prefork", 8), ("solo", 2)])
def test_a_long_wait_in_a_queue_or_a_worker_brings_no_copy(site, broker, pool, count):
    site.start(beats=1, workers=1, pool=pool, concurrency=1)
    keys = [f"waits-{number}" for number in range(count)]
    send(site, "gate", task="wait_for")
    send(site, *keys)
    after_a_purge_elsewhere(site, broker)
    assert set(states(*keys)) == {"sent"}
    (site.project.folder / "gate").touch()

    wait_for_state("succeeded", *keys)
    assert {fire(key).copy for key in keys} == {1}


def test_purged_fires_are_lost_and_free_their_keys_and_can_be_resent(site, broker):
    site.start(beats=1)
    send(site, "a", "b", "c")
    broker.purge()
    site.start(workers=1)
    wait_for_state("lost", "a", "b", "c")
    assert "purged" in fire("a").error

    again = schedule_once(site.note, "a-again", run_in=0, run_key="a2", idempotency_key="a")
    assert not again.was_existing
    before = fire("b")
    after = resend(before.id)
    assert (after.id, after.task_id, after.copy) == (before.id, before.task_id, 2)
    wait_for_state("succeeded", "a2", "b")
    assert ran(site) == ["a-again", "b"]
    assert states("a", "c") == ["lost", "lost"]


def test_what_an_unguarded_worker_may_have_run_is_never_lost(site, broker):
    site.start(beats=1)
    unguarded = site.project.worker("-Q", broker.queue(), env={"UNGUARDED": "1"})
    send(site, "a")
    site.project.wait_for_runs(1)
    site.project.processes[0].wait_for_log("A worker without the guard")
    unguarded.terminate()
    site.project.worker("-Q", broker.queue())

    after_a_purge_elsewhere(site, broker)
    assert (states("a"), fire("a").copy, ran(site)) == (["sent"], 1, ["a"])


def test_nor_is_it_sent_again_when_redis_forgets(frail_site, forgetful):
    site, queue = frail_site, frail_site.broker.queue()
    beat, guarded = site.start(beats=1, workers=1)
    its_polls = wait_until(lambda: polling_clients(forgetful), "the worker to poll")
    site.project.worker("-Q", queue, env={"UNGUARDED": "1"})
    guarded.freeze()
    wait_until(lambda: not its_polls & polling_clients(forgetful), "its last poll to time out")
    send(site, "a")
    site.project.wait_for_runs(1)
    guarded.thaw()
    flush(forgetful)

    beat.wait_for_log("A worker without the guard")
    time.sleep(healing.DOUBT * ROUND)
    assert (states("a"), fire("a").copy, ran(site)) == (["sent"], 1, ["a"])


def test_a_retry_that_the_broker_forgot_reads_lost(frail_site, forgetful):
    site = frail_site
    _, worker = site.start(beats=1, workers=1, pool="prefork", concurrency=1)
    send(site, "gate", task="retry_into")
    site.project.wait_for_runs(1)
    site.app.control.cancel_consumer(site.broker.queue(), reply=True, limit=1, timeout=30)
    wait_until(lambda: not polling_clients(forgetful), "its last poll to time out")
    (site.project.folder / "gate").touch()
    wait_for_state("retrying", "gate")
    worker.terminate()
    flush(forgetful)
    site.start(workers=1)

    wait_for_state("lost", "gate")
    assert ran(site) == ["gate"]


@on_rabbitmq
def test_a_stopping_worker_waits_out_a_short_outage_to_report(site, proxy_to, migrated_url):
    proxy = proxy_to(migrated_url)
    site.start(beats=1)
    site.project.write(SOURCE, taskq_url=proxy.url)
    [worker] = site.start(workers=1, pool="prefork")
    send(site, "gate", task="wait_for")
    site.project.wait_for_runs(1)
    proxy.refuse()
    (site.project.folder / "gate").touch()
    worker.wait_for_log("Fires wait")
    worker.send(signal.SIGTERM)
    time.sleep(4)  # longer than it takes to stop
    proxy.resume()

    worker.wait()
    assert states("gate") == ["succeeded"]
