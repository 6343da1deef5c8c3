"""What becomes of each message of a batch, while the broker is well."""

import os
import threading
import time
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta

import pytest
import redis
from celery import Task, chord, group
from kombu import Connection, Exchange, Queue
from kombu.common import Broadcast

from celery_taskq_beat.publisher import Publisher
from tests.support.marks import needs_celery, on_rabbitmq, on_redis
from tests.support.publishing import add_job, arrived, outgoing, publish, task_ids
from tests.support.servers import free_port
from tests.support.waiting import wait_until

SECRET = "hunter2"


@pytest.fixture
def publisher(app, broker):
    app.conf.update(broker.settings)
    with closing(Publisher(app)) as publisher:
        yield publisher


@contextmanager
def channel_of(app):
    with app.connection_for_write() as connection:
        yield connection.default_channel


def fails_alone(publisher, broker, bad):
    """The reason, once each neighbour is known to have arrived exactly once."""
    good = [outgoing(n) for n in range(6)]
    result = publish(publisher, *good[:3], bad, *good[3:])
    assert (result.sent, result.outage) == (good, None)
    assert arrived(broker) == task_ids(good)
    [(message, reason)] = result.refused
    assert message is bad
    assert SECRET not in reason
    return reason


def slow(seconds):
    @contextmanager
    def around(message, headers):
        time.sleep(seconds(message))
        yield

    return around


def test_a_large_batch_arrives_in_order_in_few_round_trips(app, broker, publisher, proxy_to):
    traffic = []
    app.conf.broker_url = proxy_to(broker.url, on_traffic=traffic.append).url
    app.conf.broker_transport_options["confirm_publish"] = True
    add_job(app)
    messages = [outgoing(n) for n in range(1200)]
    assert publish(publisher, *messages)[:5] == (messages, [], None, {}, [])
    assert traffic.count(False) < 150
    received = broker.drain()
    assert [each.headers["id"] for each in received] == task_ids(messages)
    assert len({each.delivery_tag for each in received}) == len(messages)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (outgoing(SECRET, 2, 3), "takes from 0 to 2 positional arguments"),
        (outgoing(kwargs={"d": SECRET}, countdown=1), "unexpected keyword argument 'd'"),
        (outgoing(SECRET, queue="unknown"), "missing from task_queues"),
        (outgoing({SECRET}), "serializer cannot carry"),
        (outgoing(SECRET, serializer="unknown"), "No encoder installed"),
        (outgoing(SECRET, compression="unknown", countdown=1), "KeyError"),
        (outgoing(SECRET, expires="soon"), "ValueError"),
        (outgoing(headers={"a": {SECRET}}), "cannot carry a header"),
        (outgoing(SECRET, exchange="taskq-test-absent", routing_key="a"), "taskq-test-absent"),
        pytest.param(
            outgoing(actor="limits"),
            "soft_time_limit",
            marks=needs_celery(5, 5, "Celery does not compare the limits"),
        ),
    ],
)
def test_a_bad_message_fails_alone(app, broker, publisher, bad, words):
    app.conf.task_create_missing_queues = False
    add_job(app)
    add_job(app, "limits", time_limit=1, soft_time_limit=2)
    assert words in fails_alone(publisher, broker, bad)


@pytest.mark.parametrize("error", [KeyError, ConnectionError])
def test_a_router_that_raises_is_named_but_not_quoted(app, broker, publisher, error):
    def route(name, args, *more, **rest):
        if args == [SECRET]:
            raise error(args[0])

    app.conf.task_routes = [route]
    add_job(app)
    reason = fails_alone(publisher, broker, outgoing(SECRET))
    assert error.__name__ in reason
    assert ".route, line" in reason


def test_an_unknown_type_of_exchange_fails_alone(app, broker, publisher):
    name = broker.queue("odd")
    bad = outgoing(queue=Queue(name, Exchange(name, "odd"), "a"))
    assert "'odd'" in fails_alone(publisher, broker, bad)


@on_rabbitmq
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"immediate": True}, "immediate"),
        ({"headers": {"a": "x" * 200_000}}, "exceed a frame"),
        ({"user_id": "somebody"}, "user_id"),
        ({"expiration": 10**12}, "expiration"),
        ({"priority": 300}, "cannot carry"),
    ],
)
def test_what_rabbitmq_never_takes_fails_alone(broker, publisher, options, words):
    assert words in fails_alone(publisher, broker, outgoing(SECRET, **options))


@on_rabbitmq
def test_a_queue_with_other_arguments_fails_alone(app, broker, publisher):
    with channel_of(app) as channel:
        Queue(broker.queue("other"), max_priority=3).declare(channel=channel)
    assert "x-max-priority" in fails_alone(publisher, broker, outgoing(queue=broker.queue("other")))


@on_rabbitmq
def test_an_unforeseen_refusal_is_found_among_later_copies(broker, publisher):
    messages = [outgoing(), outgoing(headers={"CC": 1}), outgoing()]
    refused = []
    for copy in (1, 2, 3):
        result = publish(publisher, *(each._replace(copy=copy) for each in messages))
        refused += [message.call.options for message, _ in result.refused]
        done = task_ids([*result.sent, *(message for message, _ in result.refused)])
        messages = [each for each in messages if each.fire.task_id not in done]
    assert (messages, refused) == ([], [{"headers": {"CC": 1}}])
    assert len(arrived(broker)) == 2


@on_rabbitmq
def test_a_nacked_message_is_left_for_later(broker, publisher):
    arguments = {"x-max-length": 2, "x-overflow": "reject-publish"}
    queue = Queue(broker.queue("full"), queue_arguments=arguments)
    messages, other = [outgoing(queue=queue) for _ in range(5)], outgoing()
    assert publish(publisher, *messages, other)[:5] == ([*messages[:2], other], [], None, {}, [])


@on_redis
def test_a_key_of_another_type_fails_alone(broker, publisher):
    first = outgoing(queue=broker.queue("other"))
    assert publish(publisher, first).sent == [first]
    with redis.Redis.from_url(broker.url) as client:
        for name in ("other", "undeclared"):
            client.set(f"{broker.prefix}:{broker.queue(name)}", 1)
            assert "WRONGTYPE" in fails_alone(publisher, broker, outgoing(queue=broker.queue(name)))


@pytest.mark.parametrize("kind", ["direct", "topic"])
@pytest.mark.parametrize("with_exchange", [False, True])
def test_a_deleted_queue_swallows_nothing(app, broker, publisher, kind, with_exchange):
    name = broker.queue("other")
    app.conf.task_queues = [Queue(name, Exchange(name, kind), "a")]
    publish(publisher, outgoing(queue=name), outgoing())
    broker.drain()
    with channel_of(app) as channel:
        app.amqp.queues[name].declare(channel=channel)
        channel.queue_delete(name)
        if with_exchange:
            channel.exchange_delete(name)
    messages = [outgoing(queue=name if n % 2 else None) for n in range(8)]
    assert publish(publisher, *messages)[:5] == (messages, [], None, {}, [])
    assert sorted(arrived(broker, "other")) == sorted(task_ids(messages[1::2]))
    assert arrived(broker) == task_ids(messages[::2])


def test_a_key_that_no_queue_is_bound_for_is_refused(app, broker, publisher):
    name = broker.queue("other")
    app.conf.task_queues = [Queue(name, Exchange(name, "topic"), "a.*")]
    bad = outgoing(queue=name, routing_key="b")
    assert "No queue is bound" in fails_alone(publisher, broker, bad)


def test_a_broadcast_needs_no_listener(app, broker, publisher):
    name = broker.queue("all")
    with channel_of(app) as channel:
        Exchange(name, "fanout").declare(channel=channel)
    message = outgoing(queue=Broadcast(name))
    assert publish(publisher, message)[:5] == ([message], [], None, {}, [])


@pytest.mark.parametrize("protocol", [1, 2])
def test_delays_are_reported(app, publisher, protocol):
    app.conf.update(task_protocol=protocol, task_send_sent_event=True)
    now = datetime(2030, 1, 1, tzinfo=UTC)
    app.now = lambda: now
    eta, countdown = outgoing(eta=now + timedelta(days=1)), outgoing(countdown=60)
    assert publish(publisher, eta, outgoing(), countdown).delays == {
        eta.fire.id: now + timedelta(days=1),
        countdown.fire.id: now + timedelta(seconds=60),
    }


def test_task_sent_events_arrive(app, publisher):
    app.conf.task_send_sent_event = True
    messages, seen = [outgoing(), outgoing()], []
    with app.connection_for_read() as connection:
        receiver = app.events.Receiver(connection, {"task-sent": lambda e: seen.append(e["uuid"])})
        with receiver.consumer_context(wakeup=False) as (listening, _, _):
            with suppress(TimeoutError):
                listening.drain_events(timeout=0.3)  # Redis subscribes at the first poll
            publish(publisher, *messages)
            while len(seen) < 2:
                listening.drain_events(timeout=30)
    assert seen == task_ids(messages)


def test_nothing_is_written_after_the_deadline(broker, publisher):
    assert publish(publisher, outgoing(), within=-1)[:5] == ([], [], None, {}, [])
    publish(publisher, outgoing())
    broker.drain()
    frozen = slow(lambda message: 1.1 * bool(message.call.args))
    result = publish(publisher, outgoing(), outgoing(1), outgoing(), within=1, around=frozen)
    assert result[:5] == ([], [], None, {}, [])
    later = outgoing()
    assert publish(publisher, later).sent == [later]
    assert arrived(broker) == task_ids([later])


def test_a_slow_batch_reports_what_went_out(broker, publisher):
    messages = [outgoing() for _ in range(100)]
    publisher.connect()
    result = publish(publisher, *messages, within=1, around=slow(lambda _: 0.03))
    assert 0 < len(result.sent) < 40
    assert arrived(broker) == task_ids(result.sent)


def test_a_message_that_is_always_too_slow_holds_back_no_other(publisher):
    publish(publisher, outgoing())
    first, stuck, last = outgoing(), outgoing(1), outgoing()
    around = slow(lambda message: 1.1 * bool(message.call.args))
    publish(publisher, first, stuck, last, within=1, around=around)
    assert publish(publisher, first, stuck, last, within=1, around=around).sent == [first, last]


def test_a_forked_child_leaves_the_parents_connection_alone(broker, publisher):
    before, childs, after = outgoing(), outgoing(), outgoing()
    publish(publisher, before)
    if (pid := os.fork()) == 0:
        try:
            publish(publisher, childs)
            publisher.close()
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    assert publish(publisher, after)[:5] == ([after], [], None, {}, [])
    assert arrived(broker) == task_ids([before, childs, after])


def test_no_message_goes_through_the_apps_pool(app, publisher, broker):
    class Forgetful(Task):
        def apply_async(self, args, kwargs, producer=None, **options):
            return super().apply_async(args, kwargs, **options)

    app.conf.result_backend = "cache+memory://"
    job = add_job(app)
    add_job(app, "forgetful", base=Forgetful)
    app._acquire_producer = None
    canvases = [job.s() | job.s(), group(job.s(), job.s()), chord([job.s(), job.s()], job.s())]
    messages = [outgoing(actor="forgetful"), *(outgoing(canvas=each) for each in canvases)]
    assert publish(publisher, *messages)[:5] == (messages, [], None, {}, [])
    assert len(broker.drain()) == 1 + 1 + 2 + 2


def test_a_canvas_with_a_bad_member_sends_none(app, broker, publisher):
    job = add_job(app)
    fails_alone(publisher, broker, outgoing(canvas=group(job.s(), job.s(SECRET, 2, 3))))
    reason = fails_alone(publisher, broker, outgoing(canvas=chord([job.s(), job.s()], job.s())))
    assert "result backend" in reason


@on_redis
@pytest.mark.parametrize("is_thread_safe", [False, True])
def test_a_redis_result_backend_keeps_no_subscription(app, publisher, own_server, is_thread_safe):
    url = own_server("redis").url
    app.conf.update(result_backend=url, result_backend_thread_safe=is_thread_safe)
    job = add_job(app)
    messages = [outgoing(**{"countdown": 1} if n % 10 == 0 else {}) for n in range(10_000)]
    nested = chord([job.s(), group(job.s(), job.s())], job.s())
    canvases = [group(job.s(), job.s()), job.s() | job.s(), nested]
    messages += [outgoing(canvas=each) for each in canvases]
    assert publish(publisher, *messages, within=120).sent == messages
    with redis.Redis.from_url(url) as client:
        assert "cmdstat_subscribe" not in client.info("commandstats")
        own = job.delay()
        wait_until(lambda: own.id in str(client.pubsub_channels()), "the app's own subscription")
    assert len(app.backend._pending_results.concrete) == 0


@on_redis
def test_other_threads_keep_the_apps_backend_and_pool(app, broker, publisher):
    seen = []

    def route(*args, **rest):
        def look():
            with app.producer_or_acquire() as producer:
                seen.append((type(producer).__name__, "on_task_call" in vars(app.backend)))

        thread = threading.Thread(target=look)
        thread.start()
        thread.join()

    app.conf.update(task_routes=[route], result_backend="rpc://", result_backend_thread_safe=True)
    publish(publisher, outgoing())
    assert seen == [("Producer", False)]


@on_rabbitmq
def test_replies_are_kept_for_a_call_but_not_for_beat(app, publisher):
    app.conf.result_backend = "rpc://"
    add_job(app)
    message = outgoing()
    with channel_of(app) as channel:
        publish(publisher, message)
        with pytest.raises(channel.connection.channel_errors):
            channel.queue_declare(app.thread_oid, passive=True)
        publish(publisher, message._replace(fire=message.fire._replace(source="call")))
        channel.queue_declare(app.thread_oid, passive=True)
        channel.queue_delete(app.thread_oid)


@pytest.mark.parametrize("transport", ["memory", "filesystem", "sqlalchemy"])
def test_other_transports_work(app, tmp_path, transport):
    folders = dict.fromkeys(("data_folder_in", "data_folder_out", "control_folder"), str(tmp_path))
    url, options = {
        "memory": ("memory://", {}),
        "filesystem": ("filesystem://", folders),
        "sqlalchemy": (f"sqla+sqlite:///{tmp_path}/broker.sqlite3", {}),
    }[transport]
    app.conf.update(broker_url=url, broker_transport_options=options)
    add_job(app)
    first, bad, last = outgoing(1), outgoing(headers={"a": object()}), outgoing(2)
    with closing(Publisher(app)) as publisher:
        result = publish(publisher, first, bad, last)
    assert (result.sent, result.outage) == ([first, last], None)
    assert [message for message, _ in result.refused] == [bad]
    with Connection(url, transport_options=options) as connection:
        got = [connection.default_channel.basic_get("celery", no_ack=True) for _ in range(3)]
    assert sorted(each.payload[0] for each in got if each) == [[1], [2]]


def test_eager_tasks_run_here_and_need_no_broker(app):
    app.conf.update(task_always_eager=True, broker_url=f"redis://127.0.0.1:{free_port()}")
    runs = []

    @app.task(name="job", bind=True, shared=False)
    def job(self, n):
        runs.append((n, self.request.id, self.request.headers["taskq_fire"]))

    publisher, message = Publisher(app), outgoing(5)
    publisher.connect()
    assert publish(publisher, message)[:5] == ([message], [], None, {}, [])
    assert runs == [(5, message.fire.task_id, message.fire.id)]
    assert publish(publisher, outgoing(actor="remote")).outage
