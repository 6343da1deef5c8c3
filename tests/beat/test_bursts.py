"""What only a real clock brings out: reading ahead, and publishing on a thread."""

import threading
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from celery_taskq_beat import (
    CronScheduleSpec,
    OneOff,
    cancel_scheduled,
    create_schedule,
    create_schedules,
    list_fires,
    pause,
    schedule_many,
    schedule_once,
    set_limit,
)
from celery_taskq_beat.beat import dispatch, due_work
from celery_taskq_beat.beat.dispatch import BATCH
from celery_taskq_beat.beat.tick import Beat
from celery_taskq_beat.errors import StoreUnavailable
from celery_taskq_beat.publisher import BrokerUnavailable, Published
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import due, fires
from celery_taskq_beat.store.tables import schedules
from tests.support.manual import SteeredBroker
from tests.support.marks import on_servers
from tests.support.waiting import wait_until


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


@on_servers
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


@on_servers
class TestSettling:
    @pytest.fixture
    def sent_when_settled(self, running, broker, monkeypatch):
        """How many messages the broker had as each of three batches was settled."""
        mark_sent, counts = fires.mark_sent, []

        def counting(*arguments):
            counts.append(len(broker.sent))
            mark_sent(*arguments)

        monkeypatch.setattr(fires, "mark_sent", counting)
        schedule_many(OneOff("note", run_in=0) for _ in range(3 * BATCH))
        return counts

    def test_a_short_burst_is_sent_first(self, running, sent_when_settled, monkeypatch):
        monkeypatch.setattr(dispatch, "_SETTLE_AFTER", 60)
        drain(running)
        assert sent_when_settled == [3 * BATCH] * 3
        assert list(list_fires(state="unsent")) == []

    def test_sent_batches_do_not_wait_for_a_broker_that_hangs(
        self, running, broker, sent_when_settled
    ):
        def hang_after_the_first(_):
            if broker.sent:
                wait_until(lambda: sent_when_settled, "the first batch to be settled")

        broker.answer = hang_after_the_first
        drain(running)
        assert (sent_when_settled[0], len(broker.sent)) == (BATCH, 3 * BATCH)

    def test_batches_that_could_not_be_settled_are_not_sent_again(
        self, running, broker, monkeypatch
    ):
        def fail(*_):
            raise StoreUnavailable("It is down.")

        schedule_many(OneOff("note", run_in=0) for _ in range(3 * BATCH))
        with monkeypatch.context() as patch:
            patch.setattr(fires, "mark_sent", fail)
            with pytest.raises(StoreUnavailable):
                running.tick_or_raise()
        drain(running)
        assert [copy for _, copy in broker.copies] == [1] * 3 * BATCH
        assert list(list_fires(state="unsent")) == []


@on_servers
class TestManySchedules:
    @pytest.fixture
    def names(self, running):
        names = [f"{n:04}" for n in range(BATCH)]
        create_schedules(CronScheduleSpec("note", "0 0 29 2 *", name=name) for name in names)
        slot = datetime.now(UTC).replace(microsecond=0) - timedelta(seconds=1)
        with running._database.transaction() as link:
            link.execute(schedules.update().values(due_at=slot, next_slot=slot, local_slot=None))
        return names

    @pytest.fixture
    def claimed(self, monkeypatch):
        """The size of each transaction that claims them."""
        advance, sizes = due.advance, []

        def counting(link, queue, progress):
            sizes.append(len(progress))
            advance(link, queue, progress)

        monkeypatch.setattr(due, "advance", counting)
        return sizes

    def test_they_are_claimed_in_halves_and_sent_in_order(self, running, broker, names, claimed):
        drain(running)
        assert claimed == [BATCH // 2] * 2
        assert [message.fire.name for message in broker.sent] == names

    def test_a_cap_goes_to_the_first_of_them(self, running, broker, names, claimed):
        set_limit("note", 3)
        running.tick()
        assert claimed[0] == BATCH
        assert [message.fire.name for message in broker.sent] == names[:3]

    @pytest.mark.parametrize("failing", [0, -1])
    def test_a_half_that_fails_holds_up_only_itself(
        self, running, broker, names, monkeypatch, failing
    ):
        insert = fires.insert

        def fail_in_one_half(link, new, *rest):
            if new[failing].name == names[failing]:
                raise StoreUnavailable("It is down.")
            insert(link, new, *rest)

        with monkeypatch.context() as patch:
            patch.setattr(fires, "insert", fail_in_one_half)
            with pytest.raises(StoreUnavailable):
                running.tick_or_raise()
        assert len(broker.sent) == BATCH // 2
        drain(running)
        assert sorted(message.fire.name for message in broker.sent) == names


class TestBeforeTheSlot:
    @pytest.fixture
    def moment(self, running, monkeypatch):
        monkeypatch.setattr(due_work, "LEAD", 5)  # so that a slow machine has time
        return datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=4)

    @pytest.fixture
    def early(self, broker):
        """The messages that were offered for composing early."""
        offered = []
        broker.compose_early = lambda messages, _: offered.extend(messages) or messages
        return offered

    def fire(self, running, broker, moment, count):
        assert (broker.sent, list(list_fires())) == ([], [])
        while len(broker.sent) < count:
            time.sleep(running.tick())
        drain(running)
        assert min(fire.created_at for fire in list_fires()) >= moment
        assert {fire.id for fire in list_fires()} == {each.fire.id for each in broker.sent}

    def test_one_offs_fire_as_they_are_at_their_time(self, running, broker, moment, early):
        schedule_many(OneOff("note", ["old"], run_at=moment, run_key=key) for key in "abc")
        drain(running)
        assert [message.fire.run_key for message in early] == ["a", "b", "c"]
        cancel_scheduled("a")
        for key in "bd":
            schedule_once("note", "new", run_at=moment, run_key=key)
        self.fire(running, broker, moment, 3)
        sent = sorted((message.fire.run_key, *message.call.args) for message in broker.sent)
        assert sent == [("b", "new"), ("c", "old"), ("d", "new")]
        assert [message for message in broker.sent if message in early] == [early[2]]

    def test_schedules_fire_as_they_are_at_their_slot(self, running, broker, moment, early):
        def create(name, actor="note"):
            daily = f"DTSTART:{moment:%Y%m%dT%H%M%SZ}\nRRULE:FREQ=DAILY"
            return create_schedule(actor, daily, name=name, args=["old"])

        _, edited, disabled, deleted, skipped = map(create, "abcde")
        create("f", "other")
        drain(running)
        assert [message.fire.name for message in early] == list("abcdef")
        edited.update(args=["new"])
        disabled.disable()
        deleted.delete()
        skipped.skip_next()
        pause("other")
        self.fire(running, broker, moment, 2)
        sent = sorted((message.fire.name, *message.call.args) for message in broker.sent)
        assert sent == [("a", "old"), ("b", "new")]

    @pytest.mark.parametrize("store_kind", ["postgresql"])
    def test_what_is_due_now_goes_between_the_pages(self, running, broker, moment, early):
        schedule_many(OneOff("note", run_at=moment) for _ in range(2 * BATCH + 1))
        assert (running.tick(), len(early)) == (0, BATCH)
        schedule_once("other", run_in=0)
        drain(running)
        assert [message.call.actor for message in broker.sent] == ["other"]
        assert len(early) == 2 * BATCH + 1

    @pytest.mark.parametrize("store_kind", ["postgresql"])
    def test_memory_is_bounded(self, running, broker, moment, early, monkeypatch):
        monkeypatch.setattr(due_work, "_BYTES_AHEAD", 1)
        schedule_many(OneOff("note", run_at=moment) for _ in range(BATCH + 1))
        drain(running)
        assert len(early) == BATCH
        self.fire(running, broker, moment, BATCH + 1)
        assert len(broker.sent) == BATCH + 1
