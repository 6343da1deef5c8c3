from datetime import timedelta

import pytest

from celery_taskq_beat import InvalidInput, create_schedule, set_limit
from tests.support.manual import START, at, before_the_claim, slots
from tests.support.marks import on_sqlite

YESTERDAY = START - timedelta(days=1)


def hour_of(slot):
    return {"hour": slot.hour}


def test_each_slot_fires_with_its_own_time_and_the_next_slot_stays(beat):
    handle = create_schedule("note", "0 */6 * * *", catch_up="none", jitter=60, max_runs=1)
    assert handle.backfill(YESTERDAY, START, dry_run=True) == (None, 5, YESTERDAY, START)
    assert beat.advance() == []
    handle.backfill(YESTERDAY, START)
    fired = beat.advance()
    assert slots(fired) == ["00:00", "06:00", "12:00", "18:00", "00:00"]
    assert {task.source for task in fired} == {"backfill"}
    assert (handle.refresh().next_slot, handle.run_count) == (at("06:00"), 0)
    assert handle.pending_backfills() == []


def test_it_leaves_out_slots_that_are_still_owed(beat):
    handle = create_schedule("note", "@hourly", catch_up_window="1d")
    beat.clock.advance(hours=2)
    handle.backfill(START, beat.now)
    assert sorted(slots(beat.advance())) == ["00:00", "01:00", "02:00"]


def test_a_factory_gets_each_slot_and_its_failures_strike_nothing(beat, factories):
    path = factories.add(lambda slot: 1 / 0 if slot.hour == 22 else hour_of(slot), "f")
    handle = create_schedule("note", "0 21-23 * * *", payload_factory=path)
    handle.backfill(YESTERDAY, START)
    assert [task.kwargs["hour"] for task in beat.advance(hours=2)] == [21, 23]
    assert [fire.state for fire in handle.history()] == ["sent", "failed", "sent"]
    assert handle.refresh().consecutive_failures == 0


@pytest.mark.parametrize("overlap", ["skip", "buffer_one", "buffer_all", "cancel_other"])
def test_it_takes_turns_and_yields_to_a_regular_slot(beat, overlap):
    handle = create_schedule("note", "* * * * *", overlap=overlap)
    handle.backfill(START - timedelta(minutes=2), START)
    fired, order = beat.advance(minutes=1), []
    while fired:
        (task,) = fired
        order.append(task)
        beat.run(task)
        fired = beat.advance()
    assert slots(order) == ["23:58", "00:01", "23:59", "00:00"]


def test_it_waits_for_a_cap(beat):
    handle = create_schedule("note", "@hourly")
    set_limit("note", 2)
    handle.backfill(YESTERDAY, START)
    assert len(beat.advance(5)) == 2
    assert [backfill.slots for backfill in handle.pending_backfills()] == [23]
    set_limit("note", None)
    assert len(beat.advance()) == 23


def test_a_long_one_delays_no_regular_fire(beat):
    create_schedule("note", 60, name="long").backfill(YESTERDAY, START)
    create_schedule("note", 1, name="regular", max_runs=1)
    beat.clock.advance(1)
    fired = beat.advance()
    assert (len(fired), fired[0].name) == (1442, "regular")


def test_a_disable_pauses_it_and_it_can_be_cancelled(beat):
    handle = create_schedule("note", "@daily")
    handle.backfill(YESTERDAY, START)
    handle.disable()
    assert beat.advance(5) == []
    handle.enable()
    assert len(beat.advance()) == 2
    handle.backfill(YESTERDAY, START)
    assert (handle.cancel_backfills(), beat.advance()) == (1, [])


@on_sqlite
@pytest.mark.parametrize(
    ("start", "end", "words"),
    [
        (START, YESTERDAY, "Swap them"),
        (START, at("05:00"), "in the future"),
        (START - timedelta(days=400), START, "1,000,000"),
    ],
)
def test_a_bad_range(beat, start, end, words):
    with pytest.raises(InvalidInput, match=words):
        create_schedule("note", "* * * * * *").backfill(start, end)


def test_any_disable_pauses_it_but_one_may_be_asked_for_while_disabled(beat):
    create_schedule("note", "@daily").backfill(YESTERDAY, YESTERDAY)
    handle = create_schedule("note", "@daily", enabled=False, replace=True)
    handle.backfill(START, START)
    assert [task.slot for task in beat.advance(5)] == [START]


@pytest.mark.parametrize(
    ("change", "arguments"),
    [
        (lambda handle: handle.disable(), []),
        (lambda handle: handle.delete(), []),
        (lambda handle: handle.cancel_backfills(), []),
        (lambda handle: handle.update(args=["new"]), ["new"] * 5),
        (lambda handle: handle.update("0 0 * * *"), ["old"] * 2),
    ],
    ids=["disable", "delete", "cancel", "arguments", "timing"],
)
def test_a_change_that_commits_before_its_claim_wins(app, beat, change, arguments):
    handle = create_schedule("note", "0 */6 * * *", args=["old"], description="Billing")
    beat.tick()
    handle.backfill(YESTERDAY, START)
    with before_the_claim(app, lambda: change(handle)):
        fired = beat.tick()
    assert [task.args[0] for task in fired + beat.advance()] == arguments
