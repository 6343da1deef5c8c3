"""A zone's rules change, or the store's clock turns out to have been ahead."""

from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from celery.schedules import solar

from celery_taskq_beat import Actor, create_schedule, list_fires, schedule_once
from celery_taskq_beat.beat import timekeeping
from celery_taskq_beat.reports.health import status
from celery_taskq_beat.reports.why_not import why_not
from celery_taskq_beat.store.tables import fires, schedules
from tests.support.manual import START, at, names, run_sql, slots, statements
from tests.support.marks import on_sqlite
from tests.support.zone_rules import MEXICO_AFTER, MEXICO_BEFORE, ZoneRules

MEXICO = "America/Mexico_City"
YEAR = timedelta(days=365)
UPDATES = [(MEXICO_BEFORE, MEXICO_AFTER, 15), (MEXICO_AFTER, MEXICO_BEFORE, 14)]


def may(hour, minute=0, day=1):
    return datetime(2027, 5, day, hour, minute, tzinfo=UTC)


@pytest.fixture
def tzdata(beat, tmp_path):
    """`tzdata(rule)` gives Mexico City that rule. Without `restart=False`, a new beat starts."""
    with closing(ZoneRules(tmp_path / "zones")) as rules:

        def update(rule, restart=True):
            rules.set(MEXICO, rule)
            if restart:
                beat.restart()

        yield update


@pytest.mark.parametrize("keeps_wall_time", [True, False])
@pytest.mark.parametrize(("before", "after", "hour"), UPDATES)
def test_new_zone_rules_fire_a_slot_once_at_its_wall_time(
    app, beat, tzdata, before, after, hour, keeps_wall_time
):
    tzdata(before)
    create_schedule("note", "0 9 1 5 *", timezone=MEXICO)
    if not keeps_wall_time:  # as 0.2.0 stored it
        run_sql(app, schedules.update().values(local_slot=None))
    tzdata(after)
    assert [(task.slot, task.sent_at) for task in beat.advance(days=90)] == [(may(hour), may(hour))]


@on_sqlite
@pytest.mark.parametrize(("before", "after", "hour"), UPDATES)
def test_a_slot_that_has_fired_does_not_fire_again_under_new_rules(
    beat, tzdata, before, after, hour
):
    tzdata(before)
    handle = create_schedule("note", "0 9,10 1 5 *", timezone=MEXICO, catch_up="none")
    fired = beat.advance_to(may(29 - hour, 10))
    tzdata(after)
    fired += beat.advance()
    handle.disable().enable()
    fired += beat.advance(days=1)
    assert [task.slot for task in fired] == [may(29 - hour), may(hour + 1)]


@pytest.mark.parametrize("first", [MEXICO_BEFORE, MEXICO_AFTER])
@pytest.mark.parametrize("second", [MEXICO_BEFORE, MEXICO_AFTER])
def test_beats_with_different_rules_fire_each_day_once(beat, tzdata, first, second):
    beat.clock.set(may(0))
    tzdata(first)
    handle = create_schedule("note", "0 9 * * *", timezone=MEXICO, catch_up="none")
    fired = []
    for day in (1, 2):
        for hour, rules in ((13, second), (14, first), (14, second), (15, first), (15, second)):
            beat.clock.set(may(hour, day=day))  # No time elapses, so neither looks ahead again.
            tzdata(rules, restart=False)
            fired += beat.advance()
    assert ([task.slot.day for task in fired], handle.skipped()) == ([1, 2], [])


@on_sqlite
def test_a_disabled_schedule_keeps_its_wall_time_too(beat, tzdata):
    tzdata(MEXICO_AFTER)
    handle = create_schedule("note", "0 9 1 5 *", timezone=MEXICO).disable()
    tzdata(MEXICO_BEFORE)
    assert handle.enable().next_slot == may(14)


@on_sqlite
def test_a_slot_at_the_end_of_a_gap_that_is_abolished(beat, tzdata):
    tzdata(MEXICO_BEFORE)
    create_schedule("note", "30 2 4 4 *", timezone=MEXICO)
    tzdata(MEXICO_AFTER)
    assert slots(beat.advance(days=60)) == ["08:30"]


def test_looking_ahead_goes_by_pages_and_stops_at_its_horizon(app, beat, tzdata, monkeypatch):
    monkeypatch.setattr("celery_taskq_beat.store.schedules.CHUNK", 2)
    beat.clock.set(may(12))
    tzdata(MEXICO_AFTER)
    today = [create_schedule("note", "0 9 1 5 *", timezone=MEXICO, name=n) for n in "abcde"]
    later = [create_schedule("note", "0 9 9 5 *", timezone=MEXICO, name=n) for n in "vwxyz"]
    tzdata(MEXICO_BEFORE)
    for _ in range(9):
        beat.tick()
    assert {handle.refresh().next_slot for handle in today} == {may(14)}
    assert later[-1].refresh().next_slot == may(15, day=9)
    with statements(app) as seen:
        beat.tick()
    assert len(seen) == 1
    beat.advance_to(may(14, day=9) - timekeeping._ZONE_HORIZON / 2)
    for _ in range(9):
        beat.tick()
    assert later[-1].refresh().next_slot == may(14, day=9)


def be_ahead(beat, lead, minutes=6, meanwhile=lambda: None):
    beat.clock.set(beat.now + lead)
    meanwhile()
    fired = beat.advance(minutes=minutes)
    beat.clock.set(beat.now - lead)
    return fired


@pytest.mark.parametrize("restart", [False, True])
def test_schedules_resume_after_a_clock_that_was_a_year_ahead(app, beat, caplog, restart):
    often = create_schedule("note", "*/5 * * * *", name="often")
    create_schedule("note", "0 10 * * *", name="daily", catch_up="none")
    create_schedule("note", "7h", name="interval")
    create_schedule("note", "0 11 * * *", name="ending", end_at=at("00:00", day=5))
    beat.advance(minutes=1)
    be_ahead(beat, YEAR)
    if restart:
        beat.restart()
    fired = beat.advance_to(at("12:00"))
    assert slots(fired)[:2] == ["00:10", "00:15"]
    assert names(task for task in fired if task.name != "often") == ["interval", "daily", "ending"]
    assert [(skip.reason, skip.slot, skip.slots) for skip in often.skipped()] == [
        ("missed", at("00:05"), 1)
    ]
    assert often.refresh().last_fired_at == at("12:00")
    assert caplog.text.count("The store's clock was ahead") == 1
    assert any("clock was ahead" in warning for warning in status().warnings)
    beat.clock.advance(days=1)
    assert not any("clock was ahead" in warning for warning in status().warnings)


def test_only_the_slots_that_really_fired_are_passed_over(beat):
    handle = create_schedule("note", "0 * * * *", catch_up_window="2h")
    beat.advance(minutes=10)
    early = be_ahead(beat, timedelta(hours=5))
    assert slots(early) == ["04:00", "05:00"]
    beat.tick()
    handle.disable().update("0 0-12 * * *").enable()
    assert slots(beat.advance_to(at("06:00"))) == ["01:00", "02:00", "03:00", "06:00"]
    assert handle.skipped() == []


@pytest.mark.parametrize("seconds", [20, 90, 600])
def test_a_small_step_back_repeats_nothing(beat, seconds):
    create_schedule("note", 10)
    fired = beat.advance(minutes=15)
    beat.clock.set(beat.now - timedelta(seconds=seconds))
    fired += beat.advance_to(at("00:20"))
    assert [task.slot for task in fired] == [
        START + timedelta(seconds=10 * n) for n in range(1, 121)
    ]


def test_changes_made_while_the_clock_was_ahead(beat):
    edited, paused, skipped = (create_schedule("note", "0 * * * *", name=n) for n in "abc")
    skipped.skip_next()
    paused.disable()

    def change():
        edited.update("30 * * * *")
        paused.enable()
        create_schedule("note", "1h", name="d")

    beat.tick()
    be_ahead(beat, YEAR, meanwhile=change)
    fired = beat.advance_to(at("01:10"))
    assert list(zip(names(fired), slots(fired), strict=True)) == [
        ("a", "00:30"), ("b", "01:00"), ("d", "01:06"),
    ]  # fmt: skip


@pytest.mark.parametrize("is_edited_since", [False, True])
def test_a_schedule_made_under_a_wrong_clock_while_no_beat_ran(beat, caplog, is_edited_since):
    beat.clock.set(START + YEAR)
    handle = create_schedule("note", "0 * * * *")
    beat.clock.set(START)
    if is_edited_since:
        handle.update("0 1-5 * * *")
    assert slots(beat.advance(hours=1)) == ["01:00"]
    assert caplog.text.count("The store's clock was ahead") == 1


@on_sqlite
def test_schedule_objects_and_retries_resume(app, beat, factories):
    app.conf.beat_schedule = {"dawn": {"task": "note", "schedule": solar("sunrise", 51.48, 0)}}
    factory = factories.add(lambda slot: {} if beat.now < START + YEAR else 1 / 0, "moody")
    create_schedule("note", "0 12 * * *", name="retried", payload_factory=factory)
    beat.tick()
    be_ahead(beat, YEAR, minutes=1)
    assert names(beat.advance_to(at("13:00"))) == ["dawn", "retried"]


def test_leases_and_windows_from_the_future_end_in_their_usual_time(app, beat, tasks):
    unique = tasks.add("unique", base=Actor, unique_for=600)

    def store():
        schedule_once(unique, run_in=1, identity_key="k")
        for run_key in ("unsent", "running"):
            schedule_once(tasks.note, run_key=run_key, run_in=1)

    beat.tick()
    be_ahead(beat, YEAR, meanwhile=store)
    for state in ("unsent", "running"):
        run_sql(app, fires.update().where(fires.c.run_key == state).values(state=state))
    assert status().beats == ()
    fired = beat.advance(minutes=1) + beat.advance(minutes=1)
    assert [(task.run_key, task.message.copy) for task in fired] == [("unsent", 2)]
    assert [fire.state for fire in list_fires(run_key="running")] == ["lost"]
    assert len(status().beats) == 1
    beat.advance(minutes=10)
    schedule_once(unique, run_in=1, identity_key="k")
    assert [task.actor for task in beat.advance(2)] == ["unique"]


def test_a_clock_that_jumps_ahead_erases_no_history(beat):
    schedule_once(beat.app.tasks["note"], run_in=1)
    beat.run(*beat.advance(minutes=1))
    be_ahead(beat, YEAR)
    assert len(list(list_fires())) == 1


def test_early_fires_hide_no_later_failure_and_are_pruned_in_their_turn(app, beat):
    app.conf.taskq_history_retention = "1d"
    handle = create_schedule("boom", "0 12 * * *")
    beat.tick()
    beat.run(*be_ahead(beat, YEAR))
    beat.run(*beat.advance_to(at("13:00")))
    assert "Its last fire, for 2027-03-01 12:00" in why_not(handle.refresh())
    beat.advance_to(at("11:00", day=2))
    assert [fire.slot for fire in handle.history()] == [at("12:00")]
