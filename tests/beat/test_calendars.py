"""Schedules on holiday calendars, as beat fires them, and as the package changes under them."""

import sys
from datetime import UTC, date, datetime

import holidays
import pytest

from celery_taskq_beat import InvalidInput, create_schedule, cron, get_schedule
from celery_taskq_beat.beat import timekeeping
from celery_taskq_beat.store.tables import beats
from celery_taskq_beat.timing import calendars
from tests.support.manual import run_sql
from tests.support.marks import on_sqlite

CLOSED = ["* * * * SAT,SUN", "holidays:US"]


def days(fired):
    return " ".join(f"{task.slot:%m-%d}" for task in fired)


def forget_calendars():
    """As a new process would."""
    cached = ("celery_taskq_beat.rules", "celery_taskq_beat.timing")
    for name, module in list(sys.modules.items()):
        for each in vars(module).values() if name.startswith(cached) else ():
            getattr(each, "cache_clear", lambda: None)()


@pytest.fixture
def package(monkeypatch):
    """`package(*days)` installs a release of `holidays` in which the US has only these."""

    def install(*march_days, end_year=2100):
        class US(holidays.HolidayBase):
            def _populate(self, year):
                self.update({date(2027, 3, day): "Holiday" for day in march_days})

        US.end_year = end_year
        monkeypatch.setattr(holidays, "US", US)
        monkeypatch.setattr(timekeeping, "package_version", lambda: f"{march_days} {end_year}")
        forget_calendars()

    yield install
    forget_calendars()


def test_declared_and_stored_schedules_roll_alike(app, beat, tasks):
    options = {"exclude": ["* * * * sat,sun", "Holidays: us"], "roll": " Previous"}
    app.conf.beat_schedule = {"declared": {"task": "note", "schedule": "0 17 L * *", **options}}
    handle = create_schedule(tasks.other, "0 17 L * *", **options)
    assert (handle.exclude, handle.roll) == (tuple(CLOSED), "previous")
    assert days(beat.advance_to("2027-06-01")) == "03-31 03-31 04-30 04-30 05-28 05-28"


def test_schedules_that_differ_only_in_roll_do_not_share_a_plan(beat, tasks):
    for roll in ("none", "next", "previous"):
        create_schedule(tasks.note, "0 9 1 * *", name=roll, exclude=CLOSED, roll=roll)
    beat.advance_to("2027-04-02")
    coming = [get_schedule("note", roll).next_slot for roll in ("none", "next", "previous")]
    assert [f"{slot:%m-%d}" for slot in coming] == ["06-01", "05-03", "04-30"]


def test_roll_can_be_edited_and_backfilled(beat, tasks):
    handle = create_schedule(tasks.note, "0 9 6 * *", exclude=CLOSED)  # a Saturday
    assert f"{handle.update(roll='next').next_slot:%m-%d}" == "03-08"
    assert handle.backfill(datetime(2027, 1, 1, tzinfo=UTC), beat.now).slots == 2
    assert days(beat.advance(days=8)) == "01-06 02-08 03-08"


@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.parametrize(
    ("when", "rolls", "fired", "passed_over"),
    [
        # The 6th is a Saturday, and the edits come on the Sunday.
        ("0 9 6 * *", "previous next", "03-05", ""),
        ("0 9 6 * *", "previous next previous", "03-05", ""),
        ("0 9 6 * *", "next previous", "", "03-05"),
        ("0 9 6 * *", "none next", "03-08", ""),
        ("0 9 5-8 * *", "previous next", "03-05 03-08", ""),
        ("0 9 5-8 * *", "next previous", "03-05 03-08", ""),
    ],
)
def test_an_edit_of_roll_neither_repeats_nor_drops_a_slot(
    app, beat, tasks, is_declared, when, rolls, fired, passed_over
):
    ran = []
    for roll in rolls.split():
        options = {"exclude": CLOSED, "roll": roll}
        if is_declared:
            app.conf.beat_schedule = {"bill": {"task": "note", "schedule": when, **options}}
            beat.restart()
        else:
            create_schedule(tasks.note, when, name="bill", replace=True, **options)
        ran += beat.advance_to("2027-03-07 12:00")
    ran += beat.advance_to("2027-03-12")
    expected = (fired or passed_over, "") if is_declared else (fired, passed_over)
    assert (days(ran), days(get_schedule("note", "bill").skipped())) == expected


EARLIER, LATER, WEST = {"when": "0 8 6 * *"}, {"when": "0 10 6 * *"}, {"timezone": "US/Eastern"}


@on_sqlite
@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("change", [EARLIER, LATER, WEST, EARLIER | WEST])
@pytest.mark.parametrize(
    ("was", "roll", "fired", "passed_over"),
    [("previous", "next", "03-05", ""), ("next", "previous", "", "03-05")],
)
def test_roll_is_edited_along_with_the_hour_or_zone(
    beat, tasks, at_once, change, was, roll, fired, passed_over
):
    handle = create_schedule(tasks.note, "0 9 6 * *", exclude=CLOSED, roll=was)
    ran = beat.advance_to("2027-03-05 20:00")
    if not at_once:
        handle.update(**change)
    handle.update(roll=roll, **change)
    ran += beat.advance_to("2027-03-12")
    assert (days(ran), days(handle.skipped())) == (fired, passed_over)


def test_a_skipped_slot_stays_skipped_where_it_rolls_to(beat, tasks):
    handle = create_schedule(tasks.note, "0 9 6 * *", exclude=CLOSED, roll="next")
    handle.skip_next()
    assert f"{handle.update(roll='previous').next_slot:%m-%d}" == "04-06"
    assert f"{handle.unskip():%m-%d}" == "03-05"
    assert (days(beat.advance_to("2027-03-12")), handle.skipped()) == ("03-05", [])


def test_an_earlier_hour_passes_over_a_slot_that_rolled_into_the_next_month(beat, tasks):
    handle = create_schedule(tasks.note, "0 9 L 7,8 *", exclude=CLOSED, roll="next")
    beat.advance_to("2027-08-02 08:30")  # July's slot has rolled to today.
    assert days(handle.update("0 8 L 7,8 *").passed_over) == "08-02"


def test_a_new_zone_and_hour_repeat_no_slot_that_rolled_into_the_month_before(beat, tasks):
    handle = create_schedule(tasks.note, "0 9 1 * *", exclude=CLOSED, roll="previous")
    assert days(beat.advance_to("2027-04-30 10:00")) == "03-01 04-01 04-30"
    handle.update("0 8 1 * *", **WEST)
    assert days(beat.advance_to("2027-06-02")) == "06-01"


@pytest.mark.parametrize(
    ("rule", "expected"),
    [("FREQ=MONTHLY", "04-05 05-05"), ("FREQ=WEEKLY;INTERVAL=2;BYDAY=FR", "04-09 04-23 05-07")],
)
def test_an_rrule_keeps_its_days_through_a_new_zone_and_hour(beat, tasks, rule, expected):
    monday = datetime(2027, 4, 5, tzinfo=UTC)  # Further west, it is still Sunday the 4th.
    handle = create_schedule(tasks.note, f"{rule};BYHOUR=9", start_at=monday)
    handle.update(f"{rule};BYHOUR=8", **WEST)
    assert days(beat.advance_to("2027-05-10")) == expected


def test_a_first_slot_fires_once_when_the_zone_goes_east_and_back(beat, tasks):
    beat.advance_to("2027-03-02 12:00")
    handle = create_schedule(tasks.note, "0 9 2 * *", **WEST)
    handle.update(timezone="Europe/Berlin")
    assert days(beat.advance(minutes=5)) == "03-02"
    handle.update(**WEST)
    assert days(beat.advance_to("2027-04-03")) == "04-02"


def test_opening_a_day_does_not_repeat_the_slot_that_rolled_off_it(beat, tasks):
    handle = create_schedule(tasks.note, "0 9 10 * *", exclude="2027-03-10", roll="previous")
    assert days(beat.advance_to("2027-03-09 12:00")) == "03-09"
    handle.update(exclude=None, roll=None)
    assert days(beat.advance_to("2027-04-11")) == "04-10"


@pytest.mark.parametrize("exclude", [None, "0 9 * * SAT,SUN"])
def test_roll_needs_whole_days(exclude, tasks):
    with pytest.raises(InvalidInput, match="no whole day"):
        create_schedule(tasks.note, "0 9 * * *", exclude=exclude, roll="next")


@pytest.mark.parametrize(
    ("when", "roll", "before", "after", "expected"),
    [
        ("0 9 10 * *", "none", (), (10,), ""),
        ("0 9 10 * *", "none", (10,), (), "03-10"),
        ("0 9 10 * *", "next", (), (10,), "03-11"),
        ("0 9 10 * *", "next", (10,), (), "03-10"),
        ("0 9,17 10 * *", "previous", (), (9, 10), "03-08 03-08"),
        ("0 9 10 * *", "previous", (10,), (), "03-10"),
        # The package is upgraded at noon on the 5th.
        ("0 9 8 * *", "previous", (), (8,), "03-05"),  # late, but not lost
        ("0 9 8 * *", "previous", (8,), (), "03-05"),  # and not again on the 8th
        ("0 9 5 * *", "next", (), (5,), "03-05"),
        ("0 9 5,8 * *", "previous", (), (8,), "03-05"),  # It merges with one that has fired.
    ],
)
def test_stored_slots_follow_an_upgrade(beat, tasks, package, when, roll, before, after, expected):
    package(*before)
    handle = create_schedule(tasks.note, when, exclude=CLOSED, roll=roll)
    fired = beat.advance_to("2027-03-05 12:00")
    beat.restart()
    package(*after)
    fired += beat.advance_to("2027-03-12")
    assert days(fired) == expected
    assert all(task.sent_at == task.slot for task in fired if task.slot.day > 5)
    assert handle.skipped() == []


def test_a_slot_stored_by_a_process_with_an_older_package_is_checked_when_due(beat, tasks, package):
    beat.advance(0)
    package()
    create_schedule(tasks.note, "0 9 10 * *", exclude=CLOSED, roll="next")
    package(10)
    assert days(beat.advance_to("2027-03-12")) == "03-11"


def test_a_year_that_is_not_covered_fails_aloud_until_an_upgrade(beat, tasks, package):
    package(end_year=2027)
    handle = create_schedule(tasks.note, "0 9 1,31 1,12 *", exclude="holidays:US")
    with pytest.raises(InvalidInput, match="does not cover 2028"):
        create_schedule(tasks.other, "0 9 1 1 *", exclude="holidays:US")
    assert days(beat.advance_to("2028-01-01 10:00")) == "12-01 12-31"
    assert handle.refresh().state == "enabled" and handle.consecutive_failures > 3
    assert "'holidays:US' does not cover 2028" in handle.last_fire_error
    beat.restart()
    package()
    assert days(beat.advance(minutes=8)) == "01-01"


def test_a_beat_without_the_package_says_so_and_harms_no_other(
    app, beat, tasks, package, monkeypatch, caplog
):
    handle = create_schedule(tasks.note, "0 9 * * *", exclude="holidays:US")
    create_schedule(tasks.other, "0 9 * * *")
    entry = {"task": "note", "schedule": "@daily", "exclude": "holidays:US"}
    app.conf.beat_schedule = {"declared": entry}
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "holidays.registry", None)
        forget_calendars()
        assert [task.actor for task in beat.advance_to("2027-03-01 10:00")] == ["other"]
        assert "pip install 'celery-taskq-beat[holidays]'" in handle.refresh().last_fire_error
        assert "'declared' will not run. Holiday calendars need the holidays" in caplog.text
    beat.restart()
    assert [(task.actor, task.slot.hour) for task in beat.advance(minutes=8)] == [("note", 9)]


@pytest.mark.parametrize(
    "options", [{"exclude": "holidays:US"}, {"exclude": "2027-12-25", "roll": "next"}]
)
def test_they_are_refused_while_a_beat_that_cannot_read_them_is_live(app, beat, tasks, options):
    beat.tick()
    plain = create_schedule(tasks.other, "@daily")
    run_sql(app, beats.update().values(revision=None))  # as 0.2.0 writes its heartbeat
    with pytest.raises(InvalidInput, match="older release"):
        create_schedule(tasks.note, "@daily", **options)
    with pytest.raises(InvalidInput, match="older release"):
        plain.update(**options)
    assert plain.refresh().exclude == ()
    beat.restart()
    assert plain.update(**options).exclude != ()


def test_the_code_keeps_an_operators_declaration_while_an_older_beat_is_live(app, beat, tasks):
    beat.tick()
    now, (mine,) = beat.now, run_sql(app, beats.select())
    run_sql(app, beats.insert().values({**mine._mapping, "id": "older", "revision": None}))
    cron("0 9 6 * *", tasks.note, owner="operator", exclude=CLOSED, roll="next")
    beat.restart()
    beat.tick()
    assert get_schedule("note").owner == "code"
    for _ in range(30):  # The older beat's heartbeat lapses.
        beat.advance(seconds=5)
    handle = get_schedule("note")
    assert (handle.owner, handle.created_at) == ("operator", now)
    assert days(beat.advance_to("2027-03-12")) == "03-08"


def test_the_packages_version_is_known():
    assert calendars.package_version() == holidays.__version__
