"""Stock beat's state file, as Celery writes it."""

import dbm.dumb
import os
import shelve
from datetime import UTC, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from celery.beat import PersistentScheduler, ScheduleEntry
from celery.schedules import crontab, solar

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.importers.run import import_from
from tests.importers.support import at, by_name, outcomes


def run_stock_beat(app, last_runs):
    """Gives its entries."""
    scheduler = PersistentScheduler(app, schedule_filename=app.conf.beat_schedule_filename)
    for name, last_run_at in last_runs.items():
        scheduler.schedule[name] = scheduler.schedule[name].next(last_run_at)
    entries = dict(scheduler.schedule)
    scheduler.close()
    return entries


def slots_of(entry, zone):
    last = entry.last_run_at
    for _ in range(50):
        entry.schedule.nowfun = lambda last=last: last.astimezone(zone)
        last = last.astimezone(UTC) + entry.schedule.remaining_estimate(last.astimezone(zone))
        yield last
    entry.schedule.nowfun = None


@pytest.mark.parametrize("beat_came_first", [False, True])
def test_declarations_carry_on_from_their_last_runs(app, beat, tmp_path, beat_came_first):
    app.conf.beat_schedule = {
        "weekly": {"task": "note", "schedule": timedelta(days=7), "args": [{1: {2}}]},
        "hourly": {"task": "note", "schedule": crontab(minute=0)},
        "done": {"task": "note", "schedule": crontab(minute=15)},
        "dawn": {"task": "note", "schedule": solar("sunrise", 48.85, 2.35)},
        "removed": {"task": "note", "schedule": 60},
    }
    unnamed = app.add_periodic_task(3600, app.signature("note", args=["secret"]))
    theirs = run_stock_beat(
        app,
        {
            "weekly": at(days=-6, microseconds=5).astimezone(ZoneInfo("Asia/Tokyo")),
            "hourly": at(hours=-3),
            "done": at(minutes=-5).astimezone(timezone(timedelta(hours=-3, minutes=-30))),
            "dawn": at(days=-1),
            unnamed: at(minutes=-10),
        },
    )
    del app.conf.beat_schedule["removed"], app.conf.beat_schedule["weekly"]["args"]
    files = {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in tmp_path.iterdir()}
    if beat_came_first:
        assert beat.tick() == []

    report = import_from("celerybeat", app=app)
    assert {f: (f.read_bytes(), f.stat().st_mtime_ns) for f in tmp_path.iterdir()} == files
    assert outcomes(report)["removed"] == "obsolete"
    assert report.counts["schedule", "in code"] == 5
    ours = by_name(app)
    [hashed] = ours.keys() - theirs.keys()
    for name in ("weekly", "hourly", "done", unnamed):
        assert ours.get(name, ours[hashed]).next_slots(50) == [
            *slots_of(theirs[name], app.timezone)
        ]
    assert sorted(fire.name for fire in beat.tick()) == ["dawn", "hourly"]
    for file in files:  # Any of the names that the format gave it will do.
        import_from("celerybeat", str(file), app=app)
    assert beat.tick() == []


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("made-by-the-pickle",)


def test_nothing_in_the_file_is_run(app, beat, tmp_path):
    app.conf.beat_schedule = {"hourly": {"task": "note", "schedule": 3600}}
    entry = ScheduleEntry("hourly", "note", at(minutes=-10), 1, 3600, [MakesFolder()], app=app)
    with shelve.open("state") as shelf:
        shelf["entries"] = {"hourly": entry, "odd": MakesFolder()}
    report = import_from("celerybeat", "state", app=app)
    assert not (tmp_path / "made-by-the-pickle").exists()
    assert by_name(app)["hourly"].next_slot == at(minutes=50)
    assert outcomes(report)["odd"] == "left out"


def test_the_named_file_is_read_and_not_its_namesake(app, beat):
    app.conf.beat_schedule = {"hourly": {"task": "note", "schedule": 3600}}
    for name, minutes in {"state": -40, "state.db": -10}.items():
        entry = ScheduleEntry("hourly", "note", at(minutes=minutes), 1, 3600, app=app)
        with shelve.Shelf(dbm.dumb.open(name)) as shelf:
            shelf["entries"] = {"hourly": entry}
    import_from("celerybeat", "state.db", app=app)
    assert by_name(app)["hourly"].next_slot == at(minutes=50)


def test_another_file_is_refused(app, beat, tmp_path):
    with pytest.raises(InvalidInput, match="no state file at"):
        import_from("celerybeat", app=app)
    (tmp_path / "notes").write_text("These are not a shelf.")
    with pytest.raises(InvalidInput, match="cannot be read as stock beat's"):
        import_from("celerybeat", "notes", app=app)
    (tmp_path / "foreign.db").write_text("This Python has no module for it.")
    with pytest.raises(InvalidInput, match="the Python that it ran on"):
        import_from("celerybeat", "foreign", app=app)
