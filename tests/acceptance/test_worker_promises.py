"""Real workers among retries, broadcasts, add-ons, locks, full queues and restarts."""

import subprocess
import sys
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from importlib.metadata import version

import pytest
import redis
from kombu import Exchange, Queue
from sqlalchemy import create_engine, text

from celery_taskq_beat.store.engine.database import parse_url
from tests.support import services
from tests.support.databases import execute
from tests.support.marks import needs_celery, on_postgresql, on_rabbitmq, on_redis, without_a_pooler
from tests.support.waiting import wait_until
from tests.support.worker_site import Site

pytestmark = on_postgresql

COUNT_BATCHES = """
from celery_taskq_beat.store.engine.nonblocking import NonblockingStatement

def receive_counting(self, receive=NonblockingStatement.receive):
    if done := receive(self):
        record("batch", size=len(done))
    return done

NonblockingStatement.receive = receive_counting
"""
# Acknowledgements that are gathered never reach Redis, as if the worker died too soon for them.
LOSE_ACKS = """
from celery_taskq_beat.worker.celery_hooks.redis_acks import RedisAcks

RedisAcks._send = lambda self: None
"""
OLD_SENTRY = "sentry-sdk==2.50.0"
SENTRY = """
import sentry_sdk
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.transport import Transport


class Nowhere(Transport):
    def capture_envelope(self, envelope):
        pass


sentry_sdk.init(
    dsn="http://key@127.0.0.1/1",
    transport=Nowhere,
    traces_sample_rate=1,
    integrations=[CeleryIntegration()],
    auto_enabling_integrations=False,
)


@app.task(name="nesting", bind=True, acks_late=True)
def nesting(self, gate):
    note_run(sentry=sentry_sdk.VERSION, is_nested="headers" in vars(self.request))
    if self.request.retries < 2:
        raise self.retry(countdown=0)
    add.apply_async((404,), headers=self.request.headers)
    record("message", message=dict(vars(self.request), properties=None))
    while not Path(gate).exists():
        time.sleep(0.05)
"""


@pytest.fixture
def make_site(project, broker, migrated_url):
    with ExitStack() as stack:

        def make(**more):
            site = Site(project, broker, migrated_url, backend="redis", **more)
            return stack.enter_context(closing(site))

        yield make


def connections(url):
    """Those of the workers, which give their name."""
    query = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
    return execute(url, f"{query} AND application_name = 'worker'")[0][0]


NAMED = {"taskq_engine_options": {"connect_args": {"application_name": "worker"}}}


@on_redis
def test_a_fire_is_unfinished_while_any_kind_of_retry_is_on_its_way(make_site):
    source = """
@app.task(name="again", bind=True)
def again(self, how, countdown):
    note_run()
    if how == "uncounted":
        self.request.retries -= 1
        raise self.retry(args=[None, 0], countdown=countdown)
    if how == "quiet":
        self.retry(args=[None, 0], countdown=countdown, throw=False)
    if how == "resend":
        self.signature_from_request(args=[None, 0]).apply_async(countdown=countdown)
"""
    site = make_site(source=source)
    site.project.worker(pool="prefork")
    for how in ("uncounted", "quiet", "resend"):
        row = site.wait_for(site.fire("again", how, 600), "retrying")
        assert row.seen_at > datetime.now(UTC) + timedelta(seconds=500)
        fire = site.fire("again", how, 0)
        assert (site.wait_for(fire, "succeeded").retries, len(site.runs_of(fire))) == (1, 2)


def test_a_broadcast_runs_once_on_each_worker(make_site, broker):
    name = broker.queue("all")
    source = f"""
from kombu.common import Broadcast

app.conf.task_queues = [Broadcast({name!r}, durable=True, routing_key="all")]
"""
    site = make_site(source=source)
    # Celery declares no `Broadcast` for a sender, and on Redis it then misses the exchange's type.
    unheard = Queue(broker.queue("unheard"), Exchange(name, "fanout"), "all", alias=name)
    site.app.conf.task_queues = [unheard]
    workers = [site.project.worker(wait=False) for _ in range(3)]
    for worker in workers:
        worker.wait_for_log(" ready.")

    def all_listen():
        site.app.send_task("note", queue=name)
        return len({run.pid for run in site.project.runs(task="note")}) == 3

    wait_until(all_listen, "three listeners", interval=0.3)
    fire = site.send(site.add("add", options={"queue": name}), 1, 1, 2)
    site.wait_for(fire, "succeeded"), site.wait_for_drops(fire.task_id, 6)
    assert sorted(run.pid for run in site.runs_of(fire)) == sorted(each.pid for each in workers)
    assert [worker.log.count(f"[{fire.task_id}] received") for worker in workers] == [3, 3, 3]


@pytest.fixture(params=["old", "latest"])
def sentry_environment(request, tmp_path):
    if request.param == "latest":
        return {}
    target = tmp_path / "old-sentry"
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--retries=0"]
    if subprocess.run([*command, "-q", "--target", target, OLD_SENTRY]).returncode:
        services.missing(f"{OLD_SENTRY} could not be installed.")
    return {"PYTHONPATH": str(target)}


@on_redis
def test_sentrys_nested_headers_change_nothing(make_site, sentry_environment):
    site = make_site(source=SENTRY)
    site.project.worker(pool="prefork", concurrency=3, env=sentry_environment)
    fire = site.fire("nesting", "gate", options={"headers": {"headers": {"baggage": ""}}})
    [child] = site.project.wait_for_runs(1, args=[404])
    [sent] = site.project.wait_for_runs(1, "message")
    headers = {name: sent.message[name] for name in sent.message if name.startswith("taskq_")}
    headers["headers"] = {"baggage": ""}
    site.app.send_task("nesting", ["gate"], task_id=fire.task_id, retries=2, headers=headers)
    site.wait_for(site.fire("add"), "succeeded")
    site.open("gate")

    site.wait_for(fire, "succeeded"), site.wait_for_drops(fire.task_id)
    runs = site.runs_of(fire)
    assert [(run.retries, run.is_nested) for run in runs] == [(0, True), (1, True), (2, True)]
    expected = OLD_SENTRY.partition("==")[2] if sentry_environment else version("sentry-sdk")
    assert (runs[0].sentry, child.fire) == (expected, None)


@on_redis
@without_a_pooler
def test_32_processes_ride_out_a_locked_table_on_one_connection(make_site, migrated_url):
    site = make_site(**NAMED)
    worker = site.project.worker(pool="prefork", concurrency=32)
    fires = [site.fire("gated", "gate") for _ in range(32)]
    site.project.wait_for_runs(32)
    engine, counts = create_engine(parse_url(migrated_url)), []
    waiting = [site.add("add") for _ in range(10)]
    with engine.begin() as locker:
        locker.execute(text("LOCK TABLE taskq_fires"))
        site.open("gate")
        fires += map(site.send, waiting)
        worker.wait_for_log("Fires wait")
        site.app.send_task("note")
        site.project.wait_for_runs(1, task="note")
        # Long enough for several statements to be abandoned.
        wait_until(lambda: counts.append(connections(migrated_url)) or counts[30:], interval=0.2)
        assert not site.project.runs(task="add")
    engine.dispose()
    for fire in fires:
        site.wait_for(fire, "succeeded")
    assert (1 <= max(counts) <= 3, len(site.project.runs())) == (True, len(fires) + 1)


@on_redis
@without_a_pooler
def test_connections_that_tasks_opened_are_released_when_idle(make_site, migrated_url):
    source = """
from celery_taskq_beat import list_fires
from celery_taskq_beat.store.engine import database

database.IDLE_SECONDS = 1

@app.task(name="look")
def look():
    list(list_fires())
    note_run()
    time.sleep(0.5)
"""
    site = make_site(source=source, **NAMED)
    site.project.worker(pool="prefork", concurrency=4)
    for _ in range(2):
        for fire in [site.fire("look") for _ in range(4)]:
            site.wait_for(fire, "succeeded")
        wait_until(lambda: connections(migrated_url) == 1, "all but one connection to close")


@on_rabbitmq
def test_a_message_that_waits_long_is_put_back_only_if_its_queue_confirms(
    make_site, broker, migrated_url, proxy_to
):
    name, proxy = broker.queue(), proxy_to(migrated_url)
    arguments = {"x-max-length": 1, "x-overflow": "reject-publish"}
    source = f"""
from kombu import Queue
from celery_taskq_beat.worker.celery_hooks import waiting

waiting.LONGEST_HOLD_SECONDS = 2
app.conf.task_queues = [Queue({name!r}, routing_key={name!r}, queue_arguments={arguments!r})]
"""
    site = make_site(source=source, taskq_url=proxy.url)
    site.app.conf.task_queues = [Queue(name, routing_key=name, queue_arguments=arguments)]
    worker = site.project.worker(pool="prefork")
    proxy.refuse()
    fire = site.fire("add", options={"headers": {"mine": 1}, "compression": "zlib"})
    wait_until(lambda: worker.log.count(f"[{fire.task_id}] received") > 1, "it to be put back")
    # With no consumer, one more message fills the queue.
    assert site.app.control.cancel_consumer(name, reply=True, limit=1, timeout=30)
    site.app.send_task("note")
    worker.wait_for_log("could not be put back")
    proxy.resume()
    site.wait_for(fire, "succeeded")
    assert [run.headers["mine"] for run in site.runs_of(fire)] == [1]


@on_rabbitmq
@needs_celery(5, 5, "Celery has no quorum queues")
def test_waiting_messages_hold_up_nothing_on_a_quorum_queue(make_site, broker):
    site = make_site(task_default_queue_type="quorum", worker_prefetch_multiplier=1)
    worker = site.project.worker(pool="prefork", concurrency=2)
    site.started(fire := site.fire("gated", "gate"))
    site.send(fire, *[1] * 6)
    site.app.send_task("note")
    site.project.wait_for_runs(1, task="note")
    site.open("gate")
    site.wait_for_drops(fire.task_id, 6)
    assert (len(site.runs_of(fire)), worker.log.count(f"[{fire.task_id}] received")) == (1, 7)


def test_after_a_warm_restart_fires_start_with_the_plain_tasks(make_site):
    site = make_site()
    worker = site.project.worker(pool="prefork", concurrency=1)
    site.started(running := site.fire("gated", "gate"))
    fire = site.fire("add")
    worker.wait_for_log(f"[{fire.task_id}] received")
    worker.wait_for_log(f"[{site.app.send_task('note').id}] received")
    worker.send(15)
    worker.wait_for_log("Warm shutdown")
    site.open("gate")
    worker.wait()
    assert (site.row(running).state, site.row(fire).state) == ("succeeded", "sent")

    heir = site.project.worker(pool="prefork", concurrency=1)
    [run], [plain] = site.started(fire), site.project.wait_for_runs(1, task="note")
    assert run.at - plain.at < 1
    assert running.task_id not in heir.log


def states(url):
    return dict(execute(url, "SELECT state, count(*) FROM taskq_fires GROUP BY state"))


def unacknowledged(broker):
    with redis.Redis.from_url(broker.url) as client:
        key = f"{broker.prefix}:unacked"
        return max(client.hlen(key), client.zcard(f"{key}_index"))


def flooded(site, *options, count=300, pool="prefork"):
    """A worker of two processes that is well into a flood of quick fires."""
    worker = site.project.worker(*options, pool=pool, concurrency=2)
    worker.freeze()
    site.flood("note", count)
    worker.thaw()
    site.project.wait_for_runs(count // 10)
    return worker


@on_redis
@pytest.mark.each_driver
def test_a_flood_is_claimed_on_the_event_loop_and_never_ahead_of_the_pool(
    make_site, broker, migrated_url
):
    site = make_site(source=COUNT_BATCHES, task_annotations={"gated": {"acks_late": False}})
    worker = flooded(site)
    wait_until(lambda: states(migrated_url) == {"succeeded": 300}, "the flood to end")
    assert len({run.id for run in site.project.runs()}) == len(site.project.runs()) == 300
    assert sum(batch.size for batch in site.project.runs("batch")) > 300

    worker.freeze()
    site.flood("note", 50)
    long, behind = [site.fire("gated", "gate") for _ in range(2)], site.flood("note", 5)
    worker.thaw()
    site.started(long[0]), site.started(long[1])
    wait_until(lambda: (broker.size(), unacknowledged(broker)) == (0, 5), "the early acks")
    worker.kill()
    assert {site.row(fire).state for fire in behind} == {"sent"}


@on_redis
@pytest.mark.parametrize(
    ("pool", "fault"), [("prefork", "stall"), ("prefork", "refuse"), ("gevent", "stall")]
)
def test_an_outage_in_a_flood_loses_and_doubles_nothing(
    make_site, broker, migrated_url, proxy_to, pool, fault
):
    proxy = proxy_to(migrated_url)
    site = make_site(taskq_url=proxy.url)
    worker = flooded(site, pool=pool)
    getattr(proxy, fault)()
    worker.wait_for_log("Fires wait")
    proxy.resume()
    wait_until(lambda: states(migrated_url) == {"succeeded": 300}, "the flood to end")
    assert len({run.id for run in site.project.runs()}) == len(site.project.runs()) == 300
    wait_until(lambda: not unacknowledged(broker), "every message to be acknowledged")


@on_redis
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_flood_whose_acknowledgements_are_lost_runs_once(make_site, broker, migrated_url, pool):
    site = make_site(source=LOSE_ACKS)
    worker = flooded(site, "--prefetch-multiplier=100", count=100, pool=pool)
    wait_until(lambda: states(migrated_url) == {"succeeded": 100}, "the flood to end")
    worker.kill()
    lost = unacknowledged(broker)
    assert lost

    options = broker.settings["broker_transport_options"] | {"visibility_timeout": 0}
    with site.app.connection_for_read(transport_options=options) as connection:
        connection.default_channel.qos.restore_visible(num=100)
    successor = site.project.worker()
    wait_until(lambda: successor.log.count("is dropped") == lost, "each to be dropped")
    assert (len(site.project.runs()), states(migrated_url)) == (100, {"succeeded": 100})


@on_redis
@pytest.mark.parametrize("options", [(), ("--max-tasks-per-child=3",)], ids=["usual", "recycling"])
def test_a_warm_stop_in_a_flood_leaves_each_fire_ended_or_unclaimed(
    make_site, broker, migrated_url, options
):
    site = make_site()
    worker = flooded(site, *options, count=120 if options else 600)
    worker.send(15)
    worker.wait()
    found = states(migrated_url)
    assert (set(found), found["succeeded"]) == ({"sent", "succeeded"}, len(site.project.runs()))
    assert broker.size() + unacknowledged(broker) == found["sent"]


@on_redis
def test_without_the_guard_fires_run_and_the_store_is_left_alone(make_site, migrated_url):
    site = make_site(taskq_guard=False, **NAMED)
    site.project.worker(pool="prefork")
    fire = site.fire("flaky")  # Its result is no guide: Celery may store a RETRY over the SUCCESS.
    wait_until(lambda: len(site.runs_of(fire)) == 3, "its two retries")
    assert (site.row(fire).state, connections(migrated_url)) == ("sent", 0)
