"""`run_at_start`: one fire when a beat starts and none with its declarations is live."""

from contextlib import ExitStack
from datetime import timedelta

import pytest
from celery.schedules import schedule

from celery_taskq_beat import create_schedule, get_schedule
from celery_taskq_beat.testing import ManualBeat
from tests.support.manual import START, at, names


@pytest.fixture(autouse=True)
def _declared(app):
    app.conf.beat_schedule = {
        "warm": {"task": "note", "schedule": "0 9 * * *", "run_at_start": True, "args": [7]},
        "plain": {"task": "other", "schedule": "0 10 * * *"},
    }


@pytest.fixture
def another(app, beat, migrated_url):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(ManualBeat(app, url=migrated_url, clock=beat.clock))


def test_each_start_adds_one_fire_and_moves_no_slot(beat):
    (fired,) = beat.advance(minutes=5)
    assert (fired.name, fired.source, fired.slot, fired.args) == ("warm", "start", START, [7])
    handle = get_schedule("note", "warm")
    assert (handle.next_slot, handle.run_count, handle.run_at_start) == (at("09:00"), 0, True)
    beat.restart()
    assert names(beat.advance(minutes=5)) == ["warm"]


def test_a_rolling_restart_adds_none(beat, another):
    assert names(beat.advance(1)) == ["warm"]
    second = another()
    assert second.advance(0) == []
    beat.restart()
    assert second.advance(6) + second.advance(60) + beat.advance(6) == []


def test_a_beat_that_goes_on_beside_the_new_one_means_none(beat, another):
    beat.advance(1)
    second = another()
    assert second.advance(6) + beat.advance(0) + second.advance(6) + second.advance(60) == []


def test_after_a_kill_the_successors_add_one_once_the_lease_has_ended(beat, another):
    beat.advance(1)  # It never ticks again.
    successors = [another(), another()]
    fired = [task for _ in range(12) for each in successors for task in each.advance(2)]
    assert names(fired) == ["warm"]
    assert timedelta(seconds=30) <= fired[0].slot - START <= timedelta(seconds=38)


def test_new_declarations_add_one_while_the_old_beat_is_live(app, beat, another):
    beat.advance(1)
    app.conf.beat_schedule["plain"]["schedule"] = "0 11 * * *"
    assert names(another().advance(1)) == ["warm"]


def test_which_schedules_get_one(app, beat, tasks, factories):
    own_class = schedule(3600, nowfun=lambda: beat.now)
    app.conf.beat_schedule = {"own": {"task": "note", "schedule": own_class, "run_at_start": True}}
    for name, options in {
        "stored": {"exclude": "2027-03-01", "jitter": 600},
        "factory": {"payload_factory": factories.add(lambda slot: {"at": slot.hour}, "hour")},
        "disabled": {"enabled": False},
        "later": {"start_at": at("08:00")},
    }.items():
        create_schedule(tasks.note, "0 9 * * *", name=name, run_at_start=True, **options)
    fired = {task.name: task.kwargs for task in beat.advance(minutes=1)}
    assert fired == {"own": {}, "stored": {}, "factory": {"at": 0}}


@pytest.mark.parametrize("overlap", ["skip", "buffer_one", "cancel_other"])
def test_it_waits_its_turn_and_restarts_do_not_pile_up(app, beat, overlap):
    app.conf.beat_schedule["warm"]["overlap"] = overlap
    (regular,) = beat.advance(1)
    beat.run(regular)
    (regular,) = beat.advance_to(at("09:00"))
    for _ in range(3):
        beat.restart()
        assert beat.advance(1) == []
    beat.run(regular)
    (waited,) = beat.advance(1)
    beat.run(waited)
    assert waited.source == "start" and beat.advance(1) == []
