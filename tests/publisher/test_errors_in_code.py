"""An error in code is reported as one, and never as an outage of the broker."""

import pytest
from kombu import Connection

from celery_taskq_beat.errors import InternalError
from celery_taskq_beat.publisher.broker import Broker, redis_timeouts
from tests.support.publishing import outgoing, publish


def read_what_kombu_lacks(*args):
    return Connection("memory://").transport.implements.absent


@pytest.mark.parametrize("step", ["check", "begin", "add", "finish"])
def test_it_refuses_nothing_and_blames_no_broker(publisher, monkeypatch, step):
    message = outgoing()
    with monkeypatch.context() as patch:
        patch.setattr(Broker, step, read_what_kombu_lacks)
        result = publish(publisher, message)
    assert (result.refused, type(result.outage)) == ([], InternalError)
    assert "AttributeError" in str(result.outage)
    assert "unavailable" not in str(result.outage)
    assert publish(publisher, message).sent == [message]


def test_a_bad_value_in_our_own_code_names_its_place(publisher, monkeypatch):
    monkeypatch.setattr(Broker, "check", lambda *_: redis_timeouts({"socket_timeout": "x"}))
    with pytest.raises(InternalError, match=r"ValueError.*in celery_taskq_beat\.publisher\.broker"):
        publisher.connect()
