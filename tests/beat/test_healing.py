"""Beat's watch over sent fires, on each database, by a manual clock and at the real periods."""

import logging
from contextlib import closing
from types import SimpleNamespace

import pytest
from sqlalchemy import text

from celery_taskq_beat import OneOff, list_fires, schedule_many
from celery_taskq_beat.beat.tick import Beat
from celery_taskq_beat.publisher import Published
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import unstarted
from celery_taskq_beat.worker.consumer_reports import ConsumerReports
from tests.simulation.broker import QUEUE, Broker
from tests.simulation.steps import WORKERS
from tests.support.manual import SteeredBroker, statements
from tests.support.plans import scans


@pytest.fixture
def site(app, beat, caplog):
    caplog.set_level(logging.WARNING, "celery_taskq_beat")
    runtime, broker, sender = Runtime.of(app), Broker(), SteeredBroker()

    def take(messages):
        places = {each.fire.id: broker.push(each) for each in messages}
        if len(messages) > 100:  # A receipt for each would only slow the test.
            places = dict.fromkeys(places, places[messages[0].fire.id])
        return Published(list(messages), [], None, {}, places=places)

    sender.answer = take
    workers = [ConsumerReports(f"worker-{n}", beat.clock.monotonic) for n in range(WORKERS)]
    held = []

    def wait(seconds):
        for _ in range(seconds // 5):
            for number, worker in enumerate(workers):
                worker.take_stock([QUEUE], [] if number else [each.fire.id for each in held])
                worker.report(lambda: runtime.database)
            real.tick_or_raise()
            real.tick_or_raise()
            beat.clock.advance(5)

    def send(count):
        schedule_many(OneOff("note", run_in=0) for _ in range(count))
        wait(5)

    for worker in workers:
        worker.connect([QUEUE])
    with closing(Beat(runtime, runtime.database, sender, None, broker)) as real:
        yield SimpleNamespace(broker=broker, workers=workers, held=held, wait=wait, send=send)


def copies():
    return sorted(fire.copy for fire in list_fires())


def test_all_that_the_broker_forgot_goes_again_within_a_minute(site, monkeypatch):
    monkeypatch.setattr(unstarted, "PAGE", 10)
    site.send(35)
    site.wait(600)
    site.broker.forget()
    site.wait(30)
    assert copies() == [2] * 35
    site.wait(120)
    assert len(site.broker.queue) == 35


def test_a_loss_in_the_middle_of_a_long_queue_is_found(site, monkeypatch):
    monkeypatch.setattr(unstarted, "PAGE", 10)
    site.send(35)
    site.broker.forget(3)
    site.send(20)
    site.wait(60)
    assert copies() == [1] * 52 + [2] * 3


def test_a_held_fire_goes_again_once_within_a_minute_of_its_workers_death(site, beat):
    site.send(3)
    site.held += site.broker.queue[:2]
    site.broker.delivered, site.broker.queue = site.broker.queue[:2], site.broker.queue[2:]
    site.wait(120)
    assert copies() == [1, 1, 1]
    site.held.clear()
    site.workers[0] = ConsumerReports("heir", beat.clock.monotonic)
    site.workers[0].connect([QUEUE])
    site.wait(50)
    assert copies() == [1, 2, 2]
    site.wait(60)
    assert copies() == [1, 2, 2]


@pytest.mark.parametrize("is_followed", [True, False])
def test_an_unresolved_fire_is_never_pruned_unseen(site, beat, caplog, is_followed):
    site.broker.has_stranger = not is_followed
    site.send(2)
    site.wait(30)
    for _ in range(2):  # Pruning follows a jump of the clock only gradually.
        beat.clock.advance(days=400)
        site.wait(5)
    warnings = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert len(copies()) == (2 if is_followed else 0)
    assert any("2 fires whose end no worker has reported" in w for w in warnings) != is_followed


def test_a_round_does_not_read_fires_that_it_has_stopped_following(app, site, store_kind):
    site.broker.has_stranger = True
    site.send(3000)
    site.wait(20)
    site.broker.has_stranger = False
    database = Runtime.of(app).database
    for _ in range(3):
        site.wait(30)
        site.send(1)
    if store_kind != "sqlite":
        with database.connect() as link:
            link.execute(text(f"ANALYZE {'TABLE' * (store_kind == 'mysql')} taskq_fires"))
    with statements(app) as seen:
        site.wait(10)
    reads = [each for each in seen if each[0].startswith("SELECT") and "held_by" in each[0]]
    assert reads
    reads += [each for each in seen if "route >" in each[0]]
    with database.raw_connection() as connection:
        assert [each[0] for each in reads if scans(connection, *each)] == []
