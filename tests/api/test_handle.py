from datetime import timedelta

import pytest
from celery.beat import BeatLazyFunc
from celery.schedules import BaseSchedule, crontab, solar
from sqlalchemy import text

from celery_taskq_beat import create_schedule, current_fire, get_schedule, list_schedules
from celery_taskq_beat.store.tables import schedules
from tests.support.manual import START, at, before_the_claim, events, names, run_sql, slots


def test_restarts_do_not_reset_an_interval(app, beat):
    app.conf.beat_schedule = {"weekly": {"task": "note", "schedule": timedelta(days=7)}}
    fired = []
    for _ in range(15):
        fired += beat.advance(days=1)
        beat.restart()
    assert [task.slot - START for task in fired] == [timedelta(days=7), timedelta(days=14)]


@pytest.mark.parametrize(
    ("catch_up", "expected", "dropped"),
    [("latest", ["03:00"], 2), ("all", ["01:00", "02:00", "03:00"], 0), ("none", [], 3)],
)
def test_missed_slots(beat, caplog, catch_up, expected, dropped):
    handle = create_schedule("note", "0 * * * *", catch_up=catch_up, catch_up_window="3h")
    beat.advance_to(at("00:55"))
    beat.clock.advance(at("03:10") - beat.now)
    assert slots(beat.advance()) == expected
    assert handle.next_slots(1) == [at("04:00")]
    assert sum(skip.slots for skip in handle.skipped()) == dropped
    assert sum(e.skipped_slots for e in events(caplog, "cron missed slots skipped")) == dropped


def test_beat_schedule_fires_only_the_latest_missed_slot(app, beat):
    app.conf.beat_schedule = {"often": {"task": "note", "schedule": crontab()}}
    beat.tick()
    beat.clock.advance(minutes=10, seconds=30)
    assert slots(beat.advance()) == ["00:10"]


@pytest.mark.parametrize(("late", "expected"), [(290, ["01:00"]), (310, [])])
def test_the_starting_deadline_keeps_its_meaning(app, beat, late, expected):
    app.conf.beat_cron_starting_deadline = 300
    app.conf.beat_schedule = {"hourly": {"task": "note", "schedule": crontab(minute=0)}}
    beat.tick()
    beat.clock.advance(hours=1, seconds=late)
    assert slots(beat.advance()) == expected


def test_time_spent_disabled_owes_nothing(beat):
    handle = create_schedule("note", "0 17 * * *")
    beat.advance_to(at("16:00"))
    handle.disable(note="unpaid")
    assert (handle.enabled, handle.disabled_by, handle.disabled_note) == (
        False,
        "operator",
        "unpaid",
    )
    assert beat.advance_to(at("17:10")) == []
    handle.enable()
    assert [task.slot for task in beat.advance_to(at("18:00", day=2))] == [at("17:00", day=2)]


def test_a_new_expression_fires_nothing_by_itself(beat):
    handle = create_schedule("note", "30 13 * * *")
    beat.advance_to(at("12:20"))
    handle.update("0 16 * * *")
    assert slots(beat.advance_to(at("23:00"))) == ["16:00"]


@pytest.mark.parametrize(
    "change",
    [{"description": "x"}, {"args": [1]}, {"end_at": at("23:00")}, {"when": "0  *  * * *"}],
)
def test_an_edit_that_leaves_the_timing_alone_keeps_the_owed_slot(beat, change):
    handle = create_schedule("note", "0 * * * *")
    beat.clock.advance(hours=1, minutes=5)
    handle.update(**change)
    assert slots(beat.advance()) == ["01:00"]


def test_an_edit_keeps_an_intervals_anchor(beat):
    handle = create_schedule("note", 3600)
    beat.advance(minutes=20)
    handle.update(timezone="Asia/Kolkata", tags=["x"])
    assert slots(beat.advance(hours=2)) == ["01:00", "02:00"]


def test_a_schedule_that_starts_tomorrow_holds_up_no_other(beat):
    create_schedule("note", 60, name="a", start_at=at("00:00", day=2))
    create_schedule("note", "0 */12 * * *", name="b")
    assert names(beat.advance(days=1)) == ["b", "a", "b"]


def test_bounds(beat):
    ending = create_schedule("note", "* * * * *", name="ending", end_at=at("00:02:30"))
    counted = create_schedule("other", "* * * * *", max_runs=3)
    create_schedule("boom", "* * * * *", start_at=at("00:03"), exclude=["4-8 * * * *"])
    assert counted.next_slots(9) == [at("00:01"), at("00:02"), at("00:03")]
    fired = beat.advance(minutes=9)
    by_actor = {a: slots(t for t in fired if t.actor == a) for a in ("note", "other", "boom")}
    assert by_actor == {
        "note": ["00:01", "00:02"],
        "other": ["00:01", "00:02", "00:03"],
        "boom": ["00:03", "00:09"],
    }
    assert [ending.refresh().state, counted.refresh().state] == ["finished", "finished"]
    counted.update(max_runs=4)
    assert slots(t for t in beat.advance(minutes=5) if t.actor == "other") == ["00:10"]


def test_max_runs_also_bounds_a_backlog(beat):
    create_schedule("note", "* * * * *", max_runs=2)
    beat.clock.advance(minutes=10)
    assert slots(beat.advance(minutes=5)) == ["00:01", "00:02"]


def test_jitter_survives_a_restart_and_leaves_the_slot_alone(app, beat):
    app.conf.beat_schedule = {"a": {"task": "note", "schedule": "0 * * * *", "jitter": 120}}
    beat.advance_to(at("00:59"))
    planned = get_schedule("note", "a").next_fire_at
    fired = beat.advance_to(at("01:00:30"))
    beat.restart()
    fired += beat.advance_to(at("01:30"))
    assert [(task.slot, task.sent_at) for task in fired] == [(at("01:00"), planned)]
    assert at("01:00") < planned <= at("01:02")


def test_a_late_run_reads_its_own_slot(beat, tasks):
    seen = []
    create_schedule(tasks.add("reader", lambda: seen.append(current_fire().slot)), "0 12 * * *")
    fired = beat.advance_to(at("12:00"))
    beat.clock.advance(minutes=10)
    beat.run(*fired)
    assert seen == [at("12:00")]
    assert current_fire() is None


def test_an_rrule_fires_in_its_zone(beat):
    create_schedule("note", "FREQ=DAILY;BYHOUR=9;COUNT=2", timezone="Europe/Berlin")
    assert [task.slot for task in beat.advance(days=5)] == [at("08:00"), at("08:00", day=2)]


def test_a_clock_that_is_set_back_repeats_nothing(beat):
    handle = create_schedule("note", "0 * * * *")
    fired = beat.advance_to(at("01:10"))
    beat.clock.set(at("00:50"))
    handle.disable().enable()
    assert slots(fired + beat.advance_to(at("02:10"))) == ["01:00", "02:00"]


@pytest.mark.parametrize(
    "damage",
    [
        {"expression": "0 0 31 2 *"},
        {"expression": "nonsense"},
        {"timezone": "Mars/Olympus"},
        {"kind": "lunar"},
        {"overlap": "sometimes"},
        {"payload": b"\xff not a call"},
    ],
)
def test_a_damaged_row_is_kept_and_harms_no_other(app, beat, damage):
    bad = create_schedule("note", "* * * * *", name="bad")
    create_schedule("note", "* * * * *", name="good")
    run_sql(app, schedules.update().where(schedules.c.id == bad.id).values(damage))
    assert names(beat.advance(minutes=5)) == ["good"] * 5
    assert (bad.refresh().disabled_by, bad.consecutive_failures) == ("auto", 3)
    assert bad.last_fire_error


@pytest.mark.parametrize(("store_kind", "value"), [("postgresql", "infinity"), ("sqlite", "soon")])
@pytest.mark.each_driver
def test_an_instant_that_cannot_be_loaded_harms_no_other(app, beat, value):
    handles = [create_schedule("note", "* * * * *", name=name) for name in "abc"]
    run_sql(app, text(f"UPDATE taskq_schedules SET end_at = '{value}' WHERE name = 'b'"))
    assert names(beat.advance(minutes=1)) == ["a", "c"]
    assert f"end_at='{value}'" in handles[1].refresh().last_fire_error
    assert not handles[1].enabled


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda handle: handle.disable(), []),
        (lambda handle: handle.delete(), []),
        (lambda handle: handle.skip_next(), []),
        (lambda handle: handle.update("0 5 * * *", args=["new"]), [["new"]]),
        (lambda handle: handle.update(args=["new"]), [["new"]]),
    ],
)
def test_a_change_that_commits_before_the_claim_wins(app, beat, change, expected):
    handle = create_schedule("note", "0 * * * *", args=["old"])
    beat.advance_to(at("00:59:59"))
    beat.clock.advance(1)
    with before_the_claim(app, lambda: change(handle)):
        fired = beat.tick()
    assert [task.args for task in fired + beat.advance(minutes=5)] == expected


def test_a_schedule_made_anew_is_not_claimed_for_the_deleted_one(app, beat):
    handle = create_schedule("note", "0 * * * *")
    beat.advance_to(at("00:59:59"))
    beat.clock.advance(1)
    with before_the_claim(app, lambda: (handle.delete(), create_schedule("note", "0 5 * * *"))):
        assert beat.tick() == []
    assert get_schedule("note").next_slot == at("05:00")


def test_lazy_arguments_are_evaluated_for_each_fire(app, beat):
    counter = iter(range(1, 9))
    lazy = BeatLazyFunc(next, counter)
    entry = {"task": "note", "schedule": 60, "args": [lazy, "x"], "kwargs": {"n": lazy}}
    app.conf.beat_schedule = {"lazy": entry}
    fired = beat.advance(minutes=2)
    assert [(task.args, task.kwargs) for task in fired] == [
        ([1, "x"], {"n": 2}),
        ([3, "x"], {"n": 4}),
    ]
    get_schedule("note", "lazy").run_now()
    assert [task.args for task in beat.tick()] == [[5, "x"]]


def test_failing_lazy_arguments_are_never_auto_disabled(app, beat):
    answers = {}
    entry = {"task": "note", "schedule": 60, "args": [BeatLazyFunc(answers.__getitem__, "key")]}
    app.conf.beat_schedule = {"lazy": entry}
    assert beat.advance(minutes=6, seconds=45) == []
    answers["key"] = 7
    assert slots(beat.advance(seconds=15)) == ["00:06", "00:07"]


class OnlyIsDue(BaseSchedule):
    def is_due(self, last_run_at):
        left = 90 - (self.now() - last_run_at).total_seconds()
        return (True, 90) if left <= 0 else (False, left)


class Broken(BaseSchedule):
    def is_due(self, last_run_at):
        raise RuntimeError("no calendar")


def test_a_users_own_schedule_class(app, beat):
    app.conf.beat_schedule = {
        "own": {"task": "note", "schedule": OnlyIsDue()},
        "broken": {"task": "note", "schedule": Broken()},
    }
    fired = beat.advance(seconds=100)
    beat.restart()
    fired += beat.advance(seconds=200)
    assert [(task.slot - START).total_seconds() for task in fired] == [90, 180, 270]
    assert "no calendar" in get_schedule("note", "broken").last_fire_error


def test_solar_fires_once_at_each_event(app, beat):
    app.conf.beat_schedule = {"dawn": {"task": "note", "schedule": solar("sunrise", 51.48, 0)}}
    fired = beat.advance(days=3)
    assert [(task.slot.day, task.slot.hour) for task in fired] == [(1, 6), (2, 6), (3, 6)]


def test_relative_floors_to_the_unit(app, beat):
    beat.clock.advance(minutes=20)
    app.conf.beat_schedule = {"a": {"task": "note", "schedule": 3600, "relative": True}}
    assert slots(beat.advance(hours=2)) == ["01:00", "02:00"]


def test_celerys_own_cleanup_entry_runs(app, beat):
    app.conf.result_expires = 3600
    assert beat.advance(days=1) == []
    (handle,) = list_schedules()
    assert (handle.actor, handle.options) == ("celery.backend_cleanup", {"expires": 12 * 3600})
    assert [fire.slot for fire in handle.history()] == [at("04:00")]
