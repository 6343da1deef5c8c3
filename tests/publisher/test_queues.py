"""A queue that cannot be declared concerns only its own fires, on every transport."""

import json
import os
import sys
from base64 import b64decode
from contextlib import closing
from pathlib import Path

import boto3
import pytest
from amqp.exceptions import InternalError, NotFound
from botocore.exceptions import ClientError
from kombu import Exchange, Queue
from kombu.transport import SQS

from celery_taskq_beat.publisher import BrokerUnavailable, PartialOutage
from tests.support.brokers import ScratchBroker
from tests.support.marks import on_rabbitmq
from tests.support.publishing import arrived, outgoing, publish, task_ids
from tests.support.servers import RabbitMQ, Server, free_port
from tests.support.services import is_listening
from tests.support.waiting import wait_until

REGION = "us-east-1"
# As RabbitMQ 4.2 words it.
SWITCHED_OFF = "INTERNAL_ERROR - Feature `transient_nonexcl_queues` is deprecated.\nBy default, ..."


def among_good_ones(publisher, bad):
    """The result, and the task ids of the good messages, which must all have been sent."""
    good = [outgoing(n) for n in range(4)]
    result = publish(publisher, good[0], *bad[:1], *good[1:3], *bad[1:], good[3])
    assert result.sent == good
    return result, task_ids(good)


def are_refused(publisher, queue, words):
    bad = [outgoing(queue=queue) for _ in range(3)]
    result, good = among_good_ones(publisher, bad)
    assert ([message for message, _ in result.refused], result.outage) == (bad, None)
    assert all(words in reason for _, reason in result.refused), result.refused
    return good


def are_held_up(publisher, queue):
    result, good = among_good_ones(publisher, [outgoing(queue=queue) for _ in range(3)])
    assert (result.refused, type(result.outage)) == ([], PartialOutage)
    assert f"queue {queue!r}" in str(result.outage)
    return good


class Moto(Server):
    """Amazon's services, as moto plays them."""

    def __init__(self):
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}"

    def command(self):
        return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", self.port]

    def _answers(self):
        assert self.process.is_alive, self.process.log
        return is_listening(("127.0.0.1", self.port))


@pytest.fixture(scope="module")
def moto():
    """While it lasts, boto3 has dummy credentials and no other address."""
    server = Moto()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_ENDPOINT_URL": server.url,
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        with server:
            yield server


class Sqs:
    """An app that has two predefined queues, of which only `celery` exists."""

    def __init__(self, app, moto):
        self.client = boto3.client("sqs", region_name=REGION, endpoint_url=moto.url)
        self.url = self.client.create_queue(QueueName="celery")["QueueUrl"]
        queues = {"celery": {"url": self.url}, "gone": {"url": f"{self.url}-gone"}}
        app.conf.update(
            broker_url=f"sqs://dummy:dummy@127.0.0.1:{moto.port}",
            broker_transport_options={
                "region": REGION,
                "is_secure": False,
                "predefined_queues": queues,
            },
        )

    def arrived(self):
        answer = self.client.receive_message(QueueUrl=self.url, MaxNumberOfMessages=10)
        return [json.loads(b64decode(each["Body"]))["headers"]["id"] for each in answer["Messages"]]

    def close(self):
        self.client.delete_queue(QueueUrl=self.url)


@pytest.fixture
def sqs(app, moto):
    with closing(Sqs(app, moto)) as sqs:
        yield sqs


@pytest.mark.parametrize(
    ("queue", "words"),
    [("other", "'other' must be defined in 'predefined_queues'"), ("gone", "does not exist")],
)
def test_a_queue_that_sqs_lacks_fails_alone(sqs, publisher, queue, words):
    assert are_refused(publisher, queue, words) == sqs.arrived()


def test_a_message_too_large_for_sqs_fails_alone(sqs, publisher):
    large = outgoing("hunter2" * 300_000)
    result, good = among_good_ones(publisher, [large])
    [(message, reason)] = result.refused
    assert (message, result.outage, sqs.arrived()) == (large, None, good)
    assert "size" in reason and "hunter2" not in reason


@pytest.mark.parametrize("code", ["RequestThrottled", "ExpiredToken", "InternalError"])
def test_a_passing_error_of_sqs_refuses_nothing(sqs, publisher, monkeypatch, code):
    size = SQS.Channel._size

    def fail_for_one(channel, queue):
        if queue == "gone":
            raise ClientError({"Error": {"Code": code}}, "GetQueueAttributes")
        return size(channel, queue)

    monkeypatch.setattr(SQS.Channel, "_size", fail_for_one)
    assert are_held_up(publisher, "gone") == sqs.arrived()


def test_an_sqs_that_is_down_is_an_outage(app, sqs, publisher, monkeypatch):
    monkeypatch.setattr(SQS.Channel, "_predefined_queue_clients", {}, raising=False)
    app.conf.broker_url = f"sqs://dummy:dummy@127.0.0.1:{free_port()}"
    result = publish(publisher, outgoing(), outgoing())
    assert (result.sent, result.refused, type(result.outage)) == ([], [], BrokerUnavailable)


def test_a_beat_on_sqs_goes_on_past_a_queue_that_is_not_predefined(app, sqs, project):
    project.write(
        broker_url=app.conf.broker_url,
        broker_transport_options=app.conf.broker_transport_options,
        beat_schedule={
            "bad": {"task": "note", "schedule": 0.5, "options": {"queue": "other"}},
            "good": {"task": "note", "schedule": 0.5},
        },
    )
    beat = project.beat()
    wait_until(lambda: beat.log.count("predefined_queues") >= 3, "three refusals")
    beat.terminate()
    assert len(sqs.arrived()) >= 2
    assert "unavailable" not in beat.log


def test_an_error_that_no_transport_explains_holds_up_only_its_queue(app, publisher, tmp_path):
    folders = dict.fromkeys(("data_folder_in", "data_folder_out", "control_folder"), str(tmp_path))
    app.conf.update(broker_url="filesystem://", broker_transport_options=folders)
    app.conf.task_queues = [Queue("celery"), Queue("odd", Exchange("no/such/folder"))]
    are_held_up(publisher, "odd")


def queue_that_raises(app, broker, error):
    """Debian's RabbitMQ cannot be made to give these answers. Gives the list of attempts."""
    attempts = []

    class Failing(Queue):
        def declare(self, *args, **options):
            attempts.append(self.name)
            raise error

    app.conf.update(broker.settings, task_queues=[Queue(broker.queue()), Failing("odd")])
    return attempts


@on_rabbitmq
def test_a_feature_that_is_switched_off_costs_one_connection_a_batch(app, broker, publisher):
    attempts = queue_that_raises(app, broker, InternalError(SWITCHED_OFF, reply_code=541))
    assert are_refused(publisher, "odd", "transient_nonexcl_queues") == arrived(broker)
    assert attempts == ["odd"]


@on_rabbitmq
@pytest.mark.parametrize(
    "error",
    [
        InternalError("INTERNAL_ERROR - Cannot declare a queue: timeout", reply_code=541),
        NotFound("NOT_FOUND - home node of durable queue is down or inaccessible", reply_code=404),
    ],
)
def test_a_queue_that_rabbitmq_may_declare_later_holds_up_no_other(app, broker, publisher, error):
    queue_that_raises(app, broker, error)
    assert are_held_up(publisher, "odd") == arrived(broker)


class StrictRabbitMQ(RabbitMQ):
    def prepare(self):
        super().prepare()
        with (self.folder / "rabbitmq.conf").open("a") as file:
            file.write("deprecated_features.permit.transient_nonexcl_queues = false\n")


@pytest.mark.skipif(
    not os.environ.get("TASKQ_TEST_RABBITMQ_4_PROGRAMS"), reason="`tox -e rabbitmq4` runs it."
)
def test_a_transient_queue_that_rabbitmq_4_refuses_fails_alone(app, publisher):
    programs = Path(os.environ["TASKQ_TEST_RABBITMQ_4_PROGRAMS"])
    with StrictRabbitMQ(programs) as server, closing(ScratchBroker(server.url)) as broker:
        app.conf.update(broker.settings)
        transient = Queue(broker.queue("transient"), durable=False)
        assert are_refused(publisher, transient, "transient_nonexcl_queues") == arrived(broker)
