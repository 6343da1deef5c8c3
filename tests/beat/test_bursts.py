"""What only a real clock brings out: reading ahead, and publishing on a thread."""

import threading
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from celery_taskq_beat import OneOff, cancel_scheduled, list_fires, schedule_many, schedule_once
from celery_taskq_beat.beat.dispatch import BATCH
from celery_taskq_beat.beat.tick import Beat
from celery_taskq_beat.publisher import BrokerUnavailable, Published
from celery_taskq_beat.runtime import Runtime
from tests.support.manual import SteeredBroker, statements


@pytest.fixture
def broker():
    return SteeredBroker()


@pytest.fixture
def running(app, tasks, migrated_url, broker):
    app.conf.update(taskq_url=migrated_url, result_expires=None)
    runtime = Runtime.of(app)
    with closing(Beat(runtime, runtime.database, broker)) as running:
        running.tick()
        yield running


def drain(running):
    while running.tick() == 0:
        pass


def test_a_burst_goes_out_once_and_in_order(running, broker, store_kind):
    threads = set()
    broker.answer = lambda _: threads.add(threading.current_thread().name)
    schedule_many(OneOff("note", [n], run_in=0, run_key=f"{n:04}") for n in range(3 * BATCH + 1))
    drain(running)
    assert [message.call.args[0] for message in broker.sent] == list(range(3 * BATCH + 1))
    assert ("taskq-sender" in threads) == (store_kind != "sqlite")
    assert list(list_fires(state="unsent")) == []


@pytest.mark.parametrize("store_kind", ["postgresql", "mysql"])
def test_an_outage_in_a_burst_leaves_two_batches_claimed_and_loses_none(running, broker):
    entries = schedule_many(OneOff("note", run_in=0) for _ in range(4 * BATCH))
    broker.answer = lambda _: Published([], [], BrokerUnavailable("It is down."), {})
    running.tick()
    running.tick()
    assert len(list(list_fires())) == 2 * BATCH
    broker.answer = None
    drain(running)
    assert sorted(task_id for task_id, _ in broker.copies) == sorted(e.task_id for e in entries)


def test_a_stop_in_a_burst_sees_every_claimed_batch_through(running, broker):
    schedule_many(OneOff("note", run_in=0) for _ in range(5 * BATCH))
    broker.answer = lambda _: setattr(running, "is_stopping", True)
    running.tick()
    assert 0 < len(broker.sent) <= 2 * BATCH
    assert [fire.state for fire in list_fires()] == ["sent"] * len(broker.sent)


def test_rows_read_ahead_fire_as_they_are_at_their_time(app, running, broker, monkeypatch):
    monkeypatch.setattr(
        "celery_taskq_beat.beat.due_work.LEAD", 5
    )  # so that a slow machine has time
    moment = datetime.now(UTC) + timedelta(seconds=3)
    schedule_many(OneOff("note", ["old"], run_at=moment, run_key=key) for key in "abc")
    with statements(app) as seen:
        running.tick()
    assert (len(seen) > 1, broker.sent) == (True, [])
    cancel_scheduled("a")
    for key in "bd":
        schedule_once("note", "new", run_at=moment, run_key=key)
    while len(broker.sent) < 3:
        time.sleep(running.tick())
    sent = sorted((message.fire.run_key, *message.call.args) for message in broker.sent)
    assert sent == [("b", "new"), ("c", "old"), ("d", "new")]
    assert min(fire.created_at for fire in list_fires()) >= moment
