from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import select

from celery_taskq_beat import (
    CronScheduleSpec,
    InvalidInput,
    OneOff,
    Pause,
    TaskqError,
    UnknownActor,
    create_schedule,
    create_schedules,
    list_changes,
    list_pauses,
    list_scheduled,
    pause,
    reschedule,
    resume,
    schedule_many,
    schedule_once,
)
from celery_taskq_beat.beat.tick import Beat
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import due, tables
from celery_taskq_beat.testing import ManualBeat
from tests.support.beats import scratch_beat, stored_beat
from tests.support.manual import (
    START,
    SteeredBroker,
    at,
    before_the_claim,
    factories,
    run_sql,
    slots,
    statements,
)

each_scope = pytest.mark.parametrize("actor", [None, "bill"], ids=["everything", "one_actor"])


@pytest.fixture
def bill(app):
    app.conf.result_expires = None

    @app.task(name="bill", shared=False)
    def bill(**kwargs):
        return None

    return bill


beat = scratch_beat(START, "bill")
beat_on_each = stored_beat(START, "bill")


@each_scope
def test_a_monthly_slot_in_a_pause_fires_once_afterwards_on_three_beats(
    app, beat_on_each, bill, actor
):
    clock, runtime, broker = beat_on_each.clock, Runtime.of(app), SteeredBroker()
    create_schedule(bill, "0 9 2 * *")

    def run_three_new_beats(hours):
        broker.is_down = False  # A beat that stops closes it.
        with ExitStack() as stack:
            beats = [
                stack.enter_context(closing(Beat(runtime, runtime.database, broker)))
                for _ in range(3)
            ]
            for _ in range(4):
                clock.advance(hours=hours / 4)
                for each in beats:
                    each.tick_or_raise()

    pause(actor)
    run_three_new_beats(hours=48)
    run_three_new_beats(hours=48)
    assert broker.sent == []

    assert resume(actor)
    run_three_new_beats(hours=1)
    assert [message.fire.slot for message in broker.sent] == [at("09:00", day=2)]


@each_scope
def test_it_holds_each_kind_of_work_and_ends_by_itself(app, beat_on_each, bill, actor):
    beat = beat_on_each
    handle = create_schedule(bill, "30 0 * * *")
    handle.backfill(at("00:00") - timedelta(days=2), at("00:00"))
    schedule_once(bill, run_in=60, run_key="held")
    schedule_once(app.signature("other"), run_in=60)
    pause(actor, until=at("02:00"))

    assert [task.actor for task in beat.advance_to(at("01:59:59"))] == ["other"] * bool(actor)
    assert handle.refresh().state == "enabled"
    assert handle.next_fire_at == at("00:30")
    assert [entry.run_at for entry in list_scheduled(actor=bill)] == [at("00:01")]

    fired = [task for task in beat.advance(hours=1) if task.actor == "bill"]
    assert sorted(task.source for task in fired) == ["backfill", "backfill", "once", "schedule"]
    assert {task.sent_at for task in fired} == {at("02:00")}
    assert list_pauses() == []


@each_scope
@pytest.mark.parametrize("catch_up", ["all", "latest", "none"])
def test_a_pause_counts_as_downtime(app, bill, actor, catch_up):
    def outcome(interrupt):
        with ManualBeat(app, start=START) as beat:
            handle = create_schedule(bill, "*/20 * * * *", catch_up=catch_up, jitter=30)
            beat.advance()
            interrupt(beat)
            return slots(beat.advance(minutes=30)), [skip[4:] for skip in handle.skipped()]

    def paused(beat):
        pause(actor)
        assert beat.advance(minutes=125) == []
        resume(actor)

    fired, skipped = outcome(paused)
    assert fired
    assert skipped
    assert (fired, skipped) == outcome(lambda beat: beat.clock.advance(minutes=125))


@each_scope
def test_paused_rows_cost_a_tick_nothing_and_all_fire_afterwards(app, beat_on_each, bill, actor):
    beat = beat_on_each
    create_schedules(CronScheduleSpec(bill, "1 0 * * *", name=str(n)) for n in range(20))
    schedule_many(OneOff(bill, run_in=60) for _ in range(1100))
    pause(actor)
    assert beat.advance(120) == []

    with statements(app) as seen:
        beat.tick()
    assert len(seen) == 1
    with Runtime.of(app).reading() as link:
        assert due.look(link).due == set()

    resume(actor)
    fired = beat.advance()
    assert len({task.task_id for task in fired}) == len(fired) == 1120


@each_scope
@pytest.mark.parametrize("kind", ["schedule", "one-off"])
def test_a_pause_between_the_plan_and_the_claim_wins(app, beat, bill, actor, kind):
    create_schedule(bill, "* * * * * 1") if kind == "schedule" else schedule_once(bill, run_in=1)
    beat.advance()
    beat.clock.advance(1)
    with before_the_claim(app, lambda: pause(actor)):
        assert beat.tick() == []
    resume(actor)
    assert len(beat.advance()) == 1


@each_scope
def test_no_factory_runs_during_a_pause(beat, bill, actor):
    name = f"paused_{actor}"
    create_schedule(bill, "@hourly", payload_factory=factories.add(lambda slot: {}, name))
    pause(actor)
    beat.advance(minutes=61)
    assert factories.calls[name] == 0
    resume(actor)
    assert slots(beat.advance()) == ["01:00"]
    assert factories.calls[name] == 1


def test_changes_during_a_pause_hold(beat, bill):
    edited, disabled = (create_schedule(bill, "0 1 * * *", name=n) for n in ("edited", "disabled"))
    schedule_once(bill, run_in=60, run_key="moved")
    pause(bill)
    beat.advance(hours=2)

    edited.update(description="New words")
    disabled.disable()
    assert reschedule("moved", at("05:00"))
    assert beat.advance(60) == []

    resume(bill)
    fired = beat.advance(hours=4)
    assert [(task.name or task.run_key, task.slot) for task in fired] == [
        ("edited", at("01:00")),
        ("moved", at("05:00")),
    ]


def test_each_pause_stands_by_itself(beat, bill):
    schedule_once(bill, run_in=60)
    first = pause(bill, "bad release")
    beat.advance(120)
    pause(note="maintenance")
    assert pause(bill, "still bad").paused_at == first.paused_at
    assert [(each.actor, each.note) for each in list_pauses()] == [
        (None, "maintenance"),
        ("bill", "still bad"),
    ]
    assert (resume(), resume()) == (True, False)
    assert beat.advance(60) == []

    resume(bill)
    pause(bill)  # before any beat has seen the gap
    assert beat.advance(60) == []
    pause()
    resume(bill)
    assert beat.advance(60) == []
    resume()
    assert len(beat.advance()) == 1


def test_the_audit_trail_has_each_pause_once(beat, bill):
    for _ in range(2):
        pause(bill, "why", at("03:00"))
    for _ in range(2):
        resume(bill)
    until = at("03:00").isoformat()
    assert [(change.action, change.actor, change.fields) for change in list_changes()] == [
        ("resumed", "bill", {"note": ("why", None), "until": (until, None)}),
        ("paused", "bill", {"note": (None, "why"), "until": (None, until)}),
    ]


@each_scope
@pytest.mark.parametrize("lead", [timedelta(seconds=30), timedelta(days=30)])
def test_a_resume_outlasts_a_clock_that_was_ahead(beat_on_each, bill, actor, lead):
    beat = beat_on_each
    beat.tick()
    pause(actor)
    beat.clock.set(START + lead)
    resume(actor)
    beat.clock.set(START)
    schedule_once(bill, run_in=1)
    assert (list_pauses(), len(beat.advance(1))) == ([], 1)


def test_a_pause_that_only_the_wrong_clock_ended_holds_again(beat, bill):
    held = pause(until=START + timedelta(hours=1))
    beat.clock.set(START + timedelta(days=1))
    beat.tick()
    pause(bill)
    beat.clock.set(START)
    beat.tick()
    assert list_pauses() == [held, Pause("bill", None, START, None)]


def test_it_is_refused_while_a_beat_that_would_ignore_it_is_live(app, beat):
    beat.tick()
    run_sql(app, tables.beats.update().values(revision=None))
    [(beat_id,)] = run_sql(app, select(tables.beats.c.id))
    with pytest.raises(TaskqError, match=f"Nothing was paused: the beat {beat_id} runs"):
        pause()
    assert list_pauses() == []
    beat.clock.advance(31)
    assert pause().actor is None


def test_bad_input_pauses_nothing(app, beat, bill):
    with pytest.raises(UnknownActor, match="bill"):
        pause("bil")
    with pytest.raises(InvalidInput, match="has passed"):
        pause(until=datetime(2020, 1, 1, tzinfo=UTC))
    with pytest.raises(InvalidInput):
        pause("")
    assert list_pauses() == []

    schedule_once(app.signature("remote"), run_in=60)
    assert pause("remote").actor == "remote"
    with pytest.raises(InvalidInput, match=r"'remot' is not paused.*'remote'"):
        resume("remot")
