"""An outage is reported in bounded time, refuses nothing, and needs no restart to end."""

import time
import traceback
from contextlib import closing, contextmanager

import pytest
import redis
from celery import chord, group
from kombu.transport import memory

from celery_taskq_beat.publisher import BrokerUnavailable, PartialOutage, connection
from tests.support.brokers import ScratchBroker
from tests.support.marks import on_redis
from tests.support.publishing import add_job, arrived, outgoing, publish, task_ids
from tests.support.servers import RabbitMQ, free_port, program
from tests.support.waiting import wait_until

SECRET = "hunter2"
BOUND = 20  # seconds; without timeouts these calls never return


@pytest.fixture(autouse=True)
def short_timeout(monkeypatch):
    for module in ("broker", "connection", "rabbitmq"):
        monkeypatch.setattr(f"celery_taskq_beat.publisher.{module}.TIMEOUT", 1.5)


@pytest.fixture
def proxy(app, broker, proxy_to):
    proxy = proxy_to(broker.url)
    app.conf.update(broker.settings, broker_url=proxy.url)
    return proxy


def is_outage(publisher, *messages, **options):
    started = time.monotonic()
    result = publish(publisher, *messages or [outgoing(), outgoing()], **options)
    assert time.monotonic() - started < BOUND
    assert (result.sent, result.refused) == ([], [])
    assert isinstance(result.outage, BrokerUnavailable)
    return str(result.outage)


def works(publisher):
    message = outgoing()
    assert publish(publisher, message)[:5] == ([message], [], None, {}, [])
    return message.fire.task_id


@pytest.mark.parametrize("fault", ["refuse", "stall"])
@pytest.mark.parametrize("was_connected", [False, True])
def test_a_broker_that_goes_and_returns(broker, proxy, publisher, fault, was_connected):
    if was_connected:
        works(publisher)
    getattr(proxy, fault)()
    is_outage(publisher)
    with pytest.raises(BrokerUnavailable):
        publisher.connect()
    proxy.resume()
    assert works(publisher) in arrived(broker)


@pytest.mark.parametrize("fault", ["refuse", "stall"])
def test_a_fault_in_mid_batch_reports_only_what_arrived(broker, proxy, publisher, fault):
    messages = [outgoing(n) for n in range(1500)]

    @contextmanager
    def around(message, headers):
        if message is messages[1100]:
            getattr(proxy, fault)()
        yield

    result = publish(publisher, *messages, around=around)
    assert (result.refused, type(result.outage)) == ([], BrokerUnavailable)
    assert 0 < len(result.sent) <= 1100
    assert set(task_ids(result.sent)) <= set(arrived(broker))


def test_a_connection_that_died_while_idle_costs_no_copy(broker, proxy, publisher):
    first = works(publisher)
    proxy.cut()
    wait_until(lambda: not proxy.has_connections, "the connections to end")
    second = works(publisher)
    assert arrived(broker) == [first, second]


def test_connecting_again_at_once_sends_nothing(app, broker, proxy_to, publisher, monkeypatch):
    monkeypatch.setattr(connection, "_IDLE_AFTER", 60)
    traffic = []
    proxy = proxy_to(broker.url, on_traffic=traffic.append)
    app.conf.update(broker.settings, broker_url=proxy.url)
    works(publisher)
    traffic.clear()
    publisher.connect()
    assert traffic == []


def test_a_silent_broker_is_noticed_before_a_batch(proxy, publisher, monkeypatch):
    works(publisher)
    monkeypatch.setattr(connection, "_IDLE_AFTER", 0)
    proxy.stall()
    with pytest.raises(BrokerUnavailable):
        publisher.connect()


def test_closing_does_not_wait_for_a_frozen_broker(proxy, publisher):
    works(publisher)
    proxy.stall()
    started = time.monotonic()
    publisher.close()
    assert time.monotonic() - started < 1.4
    proxy.resume()
    works(publisher)


def test_failover_urls_rotate(app, broker, proxy_to, publisher, monkeypatch):
    monkeypatch.setattr(connection, "_IDLE_AFTER", 0)
    first, second = proxy_to(broker.url), proxy_to(broker.url)
    app.conf.update(broker.settings, broker_url=f"{first.url};{second.url}")
    for down, up in [(first, second), (second, first), (first, second)]:
        up.resume()
        down.refuse()
        works(publisher)
    assert len(arrived(broker)) == 3


@pytest.mark.parametrize(
    "url",
    [
        "redis://:{secret}@127.0.0.1:{port}/0",
        "amqp://me:{secret}@127.0.0.1:{port}//",
        "amqp://me:{secret}/x@127.0.0.1:{port}//",
        "unknown://me:{secret}@127.0.0.1:{port}//",
        "redis+socket://{folder}/absent?password={secret}",
        "sqla+postgresql://me:{secret}@127.0.0.1:{port}/db",
    ],
)
def test_no_password_is_shown(app, publisher, url, tmp_path):
    app.conf.broker_url = url.format(secret=SECRET, port=free_port(), folder=tmp_path)
    outage = publish(publisher, outgoing()).outage
    assert isinstance(outage, BrokerUnavailable)
    assert SECRET not in "".join(traceback.format_exception(outage))


@pytest.mark.parametrize("fault", ["full", "replica", "password"])
def test_a_redis_that_takes_no_writes_is_an_outage(app, own_server, publisher, fault):
    app.conf.broker_url = own_server("redis").url
    spoil, mend = {
        "full": ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
        "replica": (f"REPLICAOF 127.0.0.1 {free_port()}", "REPLICAOF NO ONE"),
        "password": ("ACL SETUSER default off", "ACL SETUSER default on"),
    }[fault]
    with redis.Redis.from_url(app.conf.broker_url, single_connection_client=True) as client:
        works(publisher)
        client.execute_command(*spoil.split())
        if fault == "password":
            client.client_kill_filter(_type="normal", skipme=True)
        is_outage(publisher)
        with pytest.raises(BrokerUnavailable):
            publisher.connect()
        client.execute_command(*mend.split())
        works(publisher)
        assert client.llen("celery") == 2


@on_redis
@pytest.mark.parametrize("fault", ["stop", "freeze"])
def test_a_result_backend_that_is_down_holds_back_only_chords(
    app, broker, own_server, publisher, fault
):
    backend = own_server("redis")
    app.conf.update(broker.settings, result_backend=backend.url)
    job = add_job(app)
    getattr(backend, fault)()
    needy = outgoing(canvas=chord([job.s(), job.s()], job.s()))
    plain = [outgoing(), outgoing(countdown=1), outgoing(canvas=group(job.s(), job.s()))]
    started = time.monotonic()
    result = publish(publisher, needy, *plain)
    assert time.monotonic() - started < 10
    assert (result.sent, result.refused) == (plain, [])
    assert "result backend" in str(result.outage)
    assert [each.headers["ignore_result"] for each in broker.drain()] == [False] * 4
    backend.start() if fault == "stop" else backend.thaw()
    assert publish(publisher, needy).sent == [needy]


class SmallRabbitMQ(RabbitMQ):
    def prepare(self):
        super().prepare()
        with (self.folder / "rabbitmq.conf").open("a") as file:
            file.write("max_message_size = 100000\n")

    def control(self, *command):
        self._run(program("rabbitmqctl", "/usr/lib/rabbitmq/bin"), *command)


@pytest.fixture(scope="module")
def rabbit():
    with SmallRabbitMQ() as server:
        yield server


@pytest.fixture
def scratch(app, rabbit):
    with closing(ScratchBroker(rabbit.url)) as scratch:
        app.conf.update(scratch.settings)
        yield scratch


def test_a_message_too_large_for_rabbitmq_fails_alone(scratch, publisher):
    good = [outgoing("x" * size) for size in (1, 1, 90_000, 1, 90_000, 1)]
    large = outgoing(SECRET * 20_000)
    result = publish(publisher, *good[:4], large, *good[4:])
    assert (result.sent, result.outage) == (good, None)
    assert [(m, "larger than" in reason) for m, reason in result.refused] == [(large, True)]
    assert arrived(scratch) == task_ids(good)


def forbidden_fails_alone(publisher, queue):
    bad, good = outgoing(queue=queue), outgoing()
    result = publish(publisher, bad, good)
    assert (result.sent, result.outage) == ([good], None)
    assert [message for message, _ in result.refused] == [bad]


def test_a_forbidden_queue_is_no_outage_of_redis(app, own_server, publisher):
    app.conf.broker_url = own_server("redis").url
    with redis.Redis.from_url(app.conf.broker_url) as client:
        client.execute_command("ACL", "SETUSER", "default", "resetkeys", "~*celery*")
    forbidden_fails_alone(publisher, "forbidden")


def test_a_forbidden_queue_is_no_outage_of_rabbitmq(app, rabbit, scratch, publisher):
    rabbit.control("add_user", "narrow", "narrow")
    rabbit.control("set_permissions", "narrow", *["default"] * 3)
    app.conf.broker_url = scratch.url.replace("guest", "narrow")
    forbidden_fails_alone(publisher, scratch.queue("forbidden"))


def test_a_refused_login_is_an_outage(app, scratch, publisher):
    app.conf.broker_url = scratch.url.replace(":guest@", f":{SECRET}@")
    text = is_outage(publisher)
    assert "ACCESS_REFUSED" in text
    assert SECRET not in text


def test_a_blocked_rabbitmq_is_an_outage_and_gets_no_more_copies(rabbit, scratch, publisher):
    works(publisher)
    rabbit.control("set_vm_memory_high_watermark", "0")
    try:
        wait_until(lambda: publish(publisher, outgoing()).outage, "the alarm")
        later = [outgoing(), outgoing()]
        assert "blocks publishers" in is_outage(publisher, *later)
        with pytest.raises(BrokerUnavailable):
            publisher.connect()
    finally:
        rabbit.control("set_vm_memory_high_watermark", "0.4")
    wait_until(lambda: publish(publisher, *later).sent == later, "the alarm's end")
    received = arrived(scratch)
    assert [received.count(each) for each in task_ids(later)] == [1, 1]


def test_a_message_that_another_transport_keeps_failing_holds_up_no_other(publisher, monkeypatch):
    put = memory.Channel._put

    def put_small(channel, queue, message, **options):
        if len(message["body"]) > 1000:
            raise OSError("too large")
        put(channel, queue, message, **options)

    monkeypatch.setattr(memory.Channel, "_put", put_small)
    assert not isinstance(publish(publisher, outgoing("x" * 999)).outage, PartialOutage)
    small = outgoing(copy=3)
    result = publish(publisher, outgoing("x" * 999, copy=3), small)
    assert (result.sent, result.refused, type(result.outage)) == ([small], [], PartialOutage)
    works(publisher)
