"""The outbox, outages, fairness and cost, with a broker that the test steers."""

from contextlib import ExitStack, closing
from datetime import timedelta

import pytest
from sqlalchemy import func, select
from sqlalchemy.exc import OperationalError

from celery_taskq_beat import (
    CronScheduleSpec,
    OneOff,
    create_schedule,
    create_schedules,
    list_fires,
    schedule_many,
    schedule_once,
    signals,
)
from celery_taskq_beat.beat.dispatch import BATCH
from celery_taskq_beat.beat.tick import Beat
from celery_taskq_beat.publisher import BrokerUnavailable, PartialOutage, Published
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import tables
from tests.support.manual import (
    SteeredBroker,
    at,
    before_the_claim,
    events,
    run_sql,
    slots,
    statements,
)


@pytest.fixture
def start(app, beat):
    """`running, broker = start()` is one more beat, which has had its first tick."""
    with ExitStack() as stack:

        def start():
            runtime, broker = Runtime.of(app), SteeredBroker()
            running = stack.enter_context(closing(Beat(runtime, runtime.database, broker)))
            running.tick()
            return running, broker

        yield start


def fail(*_):
    raise OperationalError("", None, Exception("the server went away"))


def test_an_idle_tick_is_one_statement_and_sleeps_until_the_next_slot(app, beat, start):
    create_schedules(CronScheduleSpec("note", "@daily", name=str(n)) for n in range(50))
    running, _ = start()
    with statements(app) as seen:
        assert running.tick() == 1
    assert len(seen) == 1
    schedule_once("note", run_in=0.25)
    assert running.tick() == pytest.approx(0.25, abs=0.001)


def test_another_beat_sends_the_next_copy_once_the_lease_lapses(beat, start):
    (dying, lost), (other, broker) = start(), start()
    entry = schedule_once("note", run_in=0)

    def die(_messages):
        raise SystemExit

    lost.answer = die
    with pytest.raises(SystemExit):
        dying.tick()
    beat.clock.advance(9.999)
    other.tick()
    assert broker.copies == []
    beat.clock.advance(0.001)
    other.tick()
    assert broker.copies == [(entry.task_id, 2)]


def test_after_a_store_outage_other_beats_get_time_to_settle_before_the_next_copy(app, beat, start):
    (cut_off, lost), (other, broker) = start(), start()
    entry = schedule_once("note", run_in=0)
    with statements(app, lambda _: lost.sent and fail()):
        cut_off.tick()
        beat.clock.advance(60)
        other.tick()
    for seconds, expected in ((0, []), (4.9, []), (0.1, [(entry.task_id, 2)])):
        beat.clock.advance(seconds)
        other.tick()
        assert broker.copies == expected


def test_a_beat_retries_its_settle_instead_of_sending_again(app, beat, start):
    running, broker = start()
    entry = schedule_once("note", run_in=0)
    with statements(app, lambda _: broker.sent and fail()):
        running.tick()
        running.tick()
    beat.clock.advance(60)
    running.tick()
    assert broker.copies == [(entry.task_id, 1)]
    assert [fire.state for fire in list_fires()] == ["sent"]


def test_while_the_broker_fails_slots_stay_owed(beat, start, caplog):
    running, broker = start()
    handle = create_schedule("note", "* * * * *", catch_up="latest")
    broker.is_down = True
    for _ in range(10):
        beat.clock.advance(60)
        assert 0 < running.tick() <= 1
    assert (handle.history(), handle.refresh().consecutive_failures) == ([], 0)
    assert caplog.text.count("The broker is down.") == 1
    broker.is_down = False
    running.tick()
    assert slots(message.fire for message in broker.sent) == ["00:10"]


def test_a_broker_that_connects_but_takes_nothing_gets_one_batch(beat, start):
    running, broker = start()
    broker.answer = lambda _: Published([], [], BrokerUnavailable("It is full."), {})
    first = schedule_once("note", run_in=0)
    running.tick()
    second = schedule_once("note", run_in=0)
    running.tick()
    assert [fire.task_id for fire in list_fires()] == [first.task_id]
    broker.answer = None
    running.tick()
    assert broker.copies == [(first.task_id, 3), (second.task_id, 1)]


@pytest.mark.parametrize("outage", [None, PartialOutage("The result backend is down.")])
def test_a_message_that_is_left_out_holds_up_no_other(beat, start, outage):
    running, broker = start()
    broker.answer = lambda batch: Published(
        [m for m in batch if m.fire.actor != "boom"], [], outage, {}
    )
    schedule_once("boom", run_in=0)
    create_schedule("note", 1)
    for _ in range(3):
        beat.clock.advance(1)
        running.tick()
        assert running.tick() > 0
    broker.answer = None
    assert len(broker.sent) == 3
    beat.clock.advance(10)
    running.tick()
    assert list(list_fires(state="unsent")) == []


def test_a_refused_message_fails_alone_and_is_reported(beat, start, caplog):
    running, broker = start()
    broker.answer = lambda batch: Published(batch[1:], [(batch[0], "too\nlarge")], None, {})
    schedule_many(OneOff("note", run_in=0) for _ in range(2))
    running.tick()
    assert [(fire.state, fire.error) for fire in list_fires()] == [
        ("sent", None),
        ("failed", r"too\nlarge"),
    ]
    assert [event.getMessage().count("\n") for event in events(caplog, "cron fire failed")] == [0]


def test_a_claim_that_rolls_back_sends_and_reports_nothing(app, beat, start, caplog):
    running, broker = start()
    create_schedule("note", "* * * * *", catch_up="latest")
    beat.clock.advance(minutes=5)
    heard = []

    def hear(event, **_):
        heard.append(event)

    for signal in (signals.cron_fired, signals.cron_missed_slots_skipped):
        signal.connect(hear)
    with statements(app, lambda statement: "INSERT INTO taskq_skips" in statement and fail()):
        running.tick()
    assert (broker.sent, heard, [r for r in caplog.records if hasattr(r, "event")]) == ([], [], [])
    running.tick()
    assert (len(broker.sent), sorted(heard)) == (1, ["cron fired", "cron missed slots skipped"])
    (fired,) = events(caplog, "cron fired")
    assert (fired.actor, fired.slot, fired.worker_id) == ("note", at("00:05"), running.id)


def test_of_two_beats_that_plan_one_slot_one_sends_it(app, beat, start):
    (first, one), (second, other) = start(), start()
    create_schedule("note", 1)
    beat.clock.advance(1)
    with before_the_claim(app, second.tick):
        first.tick()
    assert (len(one.sent), len(other.sent)) == (0, 1)


def test_beats_start_a_burst_on_different_rows_and_finish_each_others(beat, start):
    beats = [start(), start()]
    schedule_many(OneOff("note", run_in=0) for _ in range(3 * BATCH))
    batches = []
    running, broker = beats[0]
    broker.answer = lambda batch: batches.append(len(batch))
    running.tick()
    assert (batches[0], sum(batches)) == (BATCH // 2, 3 * BATCH)


def test_a_stop_finishes_the_batch_in_hand_and_claims_no_more(beat, start):
    running, broker = start()
    schedule_many(OneOff("note", run_in=0) for _ in range(4 * BATCH))
    broker.answer = lambda _: setattr(running, "is_stopping", True)
    running.tick()
    assert 0 < len(broker.sent) < 4 * BATCH
    assert [fire.state for fire in list_fires()] == ["sent"] * len(broker.sent)


def test_a_backlog_does_not_starve_what_is_on_time(beat):
    create_schedules(CronScheduleSpec("note", "* * * * *", name=str(n)) for n in range(2 * BATCH))
    create_schedule("other", "3 * * * *")
    beat.clock.advance(minutes=3)
    actors = [task.actor for task in beat.advance()]
    assert len(actors) == 6 * BATCH + 1
    assert actors.index("other") < 2 * BATCH


def test_a_months_backlog_fires_the_window_and_counts_the_rest(beat):
    handle = create_schedule("note", 5)
    beat.clock.advance(days=30)
    fired = beat.advance()
    assert [task.slot for task in fired] == [
        beat.now - timedelta(seconds=5 * n) for n in range(720, -1, -1)
    ]
    assert [skip.slots for skip in handle.skipped()] == [30 * 17280 - 721]


def test_editing_one_schedule_every_second_misses_no_slot(beat):
    handles = create_schedules(
        CronScheduleSpec("note", "* * * * * */5", name=str(n)) for n in range(40)
    )
    fired = []
    for second in range(10):
        beat.clock.advance(1)
        handles[second].update(args=[second])
        fired += beat.advance()
    assert len(fired) == 80


def test_pruning_keeps_unsent_fires_and_each_schedules_latest(app, beat, start):
    handle = create_schedule("note", "* * * * *", max_runs=3)
    create_schedule("other", "* * * * *", max_runs=1, catch_up="none")
    gone = create_schedule("boom", 60, max_runs=1)
    schedule_many(OneOff("note", run_in=1) for _ in range(1500))
    beat.clock.advance(minutes=3)
    beat.advance(days=6)
    gone.delete()
    assert run_sql(app, select(func.count()).select_from(tables.fires)) == [(1505,)]
    beat.clock.advance(days=2)
    for _ in range(3):
        beat.advance(seconds=1)
    assert sorted((fire.actor, fire.slot) for fire in list_fires()) == [
        ("note", at("00:03")),
        ("other", at("00:02")),
    ]
    assert run_sql(app, select(tables.skips)) == []

    running, broker = start()
    broker.answer = lambda _: Published([], [], None, {})
    unsent = schedule_once("note", run_in=0)
    running.tick()
    beat.clock.advance(days=9)
    running.tick()
    assert next(list_fires(run_key=unsent.run_key)).state == "unsent"
    assert handle.history()
