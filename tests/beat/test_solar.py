"""Solar schedules in the store: made at run time, exported, and taken over from 0.2.0."""

import sys
from datetime import timedelta

import pytest
from celery.schedules import solar

from celery_taskq_beat import InvalidInput, create_schedule, get_schedule
from celery_taskq_beat.store.tables import beats, schedules, store
from celery_taskq_beat.timing import slots as slots_module
from celery_taskq_beat.timing import solar as solar_module
from tests.support.manual import START, at, run_sql
from tests.support.marks import on_sqlite

SUNRISE = "solar sunrise 51.48 0"
MOMENT = timedelta(milliseconds=80)


def days(fired):
    return [task.slot.day for task in fired]


def test_one_made_at_run_time_takes_options_and_edits(beat):
    handle = create_schedule("note", solar("sunrise", 51.48, 0), exclude=["2027-03-02"])
    assert handle.kind == "solar"
    expected = handle.next_slots(2)
    assert [task.slot for task in beat.advance(days=3)] == expected
    assert [slot.day for slot in expected] == [1, 3]
    handle.update("solar sunset 51.48 0")
    assert [task.slot.hour for task in beat.advance(days=1)] == [17]


@on_sqlite
def test_what_cannot_work_is_refused(app, beat):
    with pytest.raises(InvalidInput, match="roll cannot apply"):
        create_schedule("note", SUNRISE, exclude=["2027-03-02"], roll="next")
    with pytest.raises(InvalidInput, match="does not happen in four years"):
        create_schedule("note", "solar sunrise 90 0")
    beat.tick()
    run_sql(app, beats.update().values(revision=None))
    with pytest.raises(InvalidInput, match="older release"):
        create_schedule("note", SUNRISE)


@on_sqlite
@pytest.mark.parametrize("off_by", [MOMENT, -MOMENT])
@pytest.mark.parametrize("has_fired", [True, False])
def test_a_row_of_the_last_release_carries_on(app, beat, has_fired, off_by):
    app.conf.beat_schedule = {"dawn": {"task": "note", "schedule": solar("sunrise", 51.48, 0.0)}}
    beat.tick()
    first, second = get_schedule("note", "dawn").next_slots(2)
    asks_at = (second if has_fired else first) + off_by
    as_it_was = schedules.update().values(
        kind="local", expression="solar sunrise at latitude 51.48, longitude 0.0", anchor=START,
        declaration="0" * 32, next_slot=asks_at, due_at=asks_at,
        last_fired_at=first + off_by if has_fired else None,
    )  # fmt: skip
    run_sql(app, as_it_was)
    run_sql(app, store.update().values(fingerprint="0" * 32))
    beat.restart()
    beat.clock.advance(at("12:00") - beat.now)
    assert days(beat.advance(days=2)) == ([2, 3] if has_fired else [1, 2, 3])
    handle = get_schedule("note", "dawn")
    assert (handle.kind, handle.skipped()) == ("solar", [])


@on_sqlite
def test_another_schedulers_run_covers_the_event(app, beat):
    event = create_schedule("other", SUNRISE, max_runs=1).next_slots(1)[0]
    beat.clock.advance(hours=12)
    entry = {"task": "note", "schedule": SUNRISE, "last_run_at": event - MOMENT}
    app.conf.beat_schedule = {"dawn": entry}
    assert days(task for task in beat.advance(days=1) if task.actor == "note") == [2]


@on_sqlite
def test_an_instant_from_another_build_of_ephem_fires_once(app, beat):
    earlier = create_schedule("note", SUNRISE).next_slots(1)[0] - MOMENT
    run_sql(app, schedules.update().values(next_slot=earlier, due_at=earlier))
    assert days(beat.advance(days=2)) == [1, 2]


@on_sqlite
def test_a_beat_without_ephem_says_so_and_goes_on_once_it_has_it(beat, monkeypatch):
    handle = create_schedule("note", SUNRISE)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "ephem", None)
        solar_module._instant_on.cache_clear()
        slots_module.next_slot.cache_clear()
        assert beat.advance(hours=9) == []
    assert "[solar]" in handle.refresh().last_fire_error
    assert days(beat.advance(days=1))[-1] == 2
