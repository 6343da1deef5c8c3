"""Slots of cron expressions and intervals, from literal cases and against their peers."""

from datetime import UTC, datetime, timedelta
from itertools import islice, pairwise
from zoneinfo import ZoneInfo

import pytest
from celery import Celery
from celery.schedules import crontab
from celery.utils.time import remaining
from croniter import croniter

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.model import Timing
from celery_taskq_beat.timing.parsing import read_exclude, read_when, seed_of
from celery_taskq_beat.timing.slots import count_slots, last_slot, next_slot, slots_after
from tests.support.marks import needs_celery

NEW_YORK, LOS_ANGELES = "America/New_York", "America/Los_Angeles"
SAO_PAULO, BERLIN = "America/Sao_Paulo", "Europe/Berlin"


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def coming(timing, after, count):
    return list(islice(slots_after(timing, after), count))


NEW_YEAR = utc("2026-01-01")

# An expected slot takes its missing leading characters from the one before.
CASES = [
    ("0 17 * * *", NEW_YORK, "auto", "2015-10-31 21:00", "11-01 22:00, 11-02 22:00"),
    ("4 16 * * *", NEW_YORK, "auto", "2025-03-08 21:04", "03-09 20:04"),
    ("0 * * * *", LOS_ANGELES, "auto", "2026-11-01 07:30", "08:00, 09:00, 10:00"),
    ("0 * * * *", LOS_ANGELES, "skip", "2026-11-01 07:30", "08:00, 10:00"),
    ("0 * * * *", LOS_ANGELES, "firstof", "2026-11-01 07:30", "08:00, 10:00"),
    ("* * * * *", "Europe/Paris", "auto", "2020-10-25 00:58", "00:59, 01:00, 01:01"),
    ("30 * * * *", NEW_YORK, "auto", "2026-03-08 06:00", "06:30, 07:30"),
    ("30 * * * *", NEW_YORK, "skip", "2026-03-08 06:00", "06:30, 07:00, 07:30"),
    ("0,30 2,3 * * *", NEW_YORK, "auto", "2013-03-10 05:00", "07:00, 07:30, 03-11 06:00"),
    ("30 2 * * *", BERLIN, "auto", "2015-10-24 00:30", "10-25 00:30, 10-26 01:30"),
    ("30 2 * * *", BERLIN, "allof", "2015-10-24 00:30", "10-25 00:30, 01:30, 10-26 01:30"),
    ("0 0 * * *", SAO_PAULO, "auto", "2018-02-17 02:05", "02-18 03:00"),
    ("0 0 * * *", SAO_PAULO, "auto", "2018-11-03 03:00", "11-04 03:00, 11-05 02:00"),
    ("0 9 * * *", "Pacific/Apia", "auto", "2011-12-29 00:00", "19:00, 12-30 10:00, 19:00"),
    ("0 0 29 2 *", "UTC", "auto", "2096-03-01 00:00", "2104-02-29 00:00"),
    ("0 9 * * 7", "UTC", "auto", "2026-01-01 00:00", "01-04 09:00"),
    ("0 0 31 * *", "UTC", "auto", "2026-01-31 00:00", "03-31 00:00, 05-31 00:00"),
    ("0 9-9 * * *", "UTC", "auto", "2026-01-01 00:00", "09:00, 01-02 09:00"),
    ("0 0 * * mon-1", "UTC", "auto", "2026-01-01 00:00", "01-05 00:00, 01-12 00:00"),
    ("0 0 * * 0-7", "UTC", "auto", "2026-01-01 00:00", "01-02 00:00, 01-03 00:00"),
    ("0 0 1 * 5#2", "UTC", "auto", "2026-01-01 00:00", "01-09 00:00, 02-01 00:00"),
    ("0 0 * * 1,5#2", "UTC", "auto", "2026-01-01 00:00", "01-05 00:00, 09 00:00, 12 00:00"),
    ("@daily", "UTC", "auto", "2026-01-01 00:00", "01-02 00:00"),
]


@pytest.mark.parametrize(("expression", "zone", "strategy", "after", "expected"), CASES)
def test_literal_cases(expression, zone, strategy, after, expected):
    texts = [after]
    for ending in expected.split(", "):
        texts.append(texts[-1][: -len(ending)] + ending)
    start, *slots = map(utc, texts)
    timing = Timing(*read_when(expression), zone, strategy, seed="any")
    assert coming(timing, start, len(slots)) == slots
    assert next_slot(timing, start) == slots[0]
    assert [last_slot(timing, slot) for slot in slots] == slots
    assert count_slots(timing, start, slots[-1], 100) == (len(slots), False)


def test_day_fields_are_ored_in_a_string_and_anded_in_a_crontab():
    def january(when):
        slots = coming(Timing(*read_when(when)), NEW_YEAR, 20)
        return [slot.day for slot in slots if (slot.year, slot.month) == (2026, 1)]

    assert january("0 22 1-7 * 6") == [1, 2, 3, 4, 5, 6, 7, 10, 17, 24, 31]
    assert january(crontab(0, 22, day_of_month="1-7", day_of_week=6)) == [3]


@pytest.mark.parametrize(
    "expression",
    [
        *("0 0 L * *", "0 0 1,L 2,3 *", "0 0 15-L * *", "0 0 L * 1", "0 0 */9 * 2"),
        *("0 0 * * 5#2", "0 0 * * 7#5", "0 0 * * L5", "0 0 * * 1#1,L0", "0 0 * 2 1-5#5"),
        *("0 0 1W * *", "0 0 15W * *", "0 0 W30 * *", "0 0 31W * *", "0 0 ? * SAT-MON"),
        *("10/20 22-2 * nov-feb *", "5 4 * * * */20", "0 0 * * 1-7/2", "0 0 */1 * 1"),
        *("H H * * H", "H/15 H(2-5) * H *", "H * * * * H", "H(0-29)/10 3 H(1-28) * *"),
    ],
)
def test_agrees_with_croniter_in_utc(expression):
    peer = croniter(expression, NEW_YEAR, hash_id="seed")
    expected = [peer.get_next(datetime) for _ in range(90)]
    timing = Timing(*read_when(expression), seed="seed")
    assert coming(timing, NEW_YEAR, 90) == expected
    assert [last_slot(timing, slot - timedelta(seconds=1)) for slot in expected[1:]] == expected[
        :-1
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"minute": "*/7", "hour": "9-17"},
        {"minute": 0, "hour": "22-2", "day_of_week": "fri-mon"},
        {"minute": [5], "hour": {9}, "day_of_month": 13, "day_of_week": "fri"},
        {"minute": "1,2,4-9/2", "hour": 0, "day_of_month": "*/10", "month_of_year": "*/3"},
        {"minute": 0, "hour": 0, "day_of_month": "29-31", "month_of_year": "1-3"},
        {"minute": 0, "hour": "9-9", "day_of_week": "*/2"},
    ],
)
def test_crontab_agrees_with_celery(fields):
    app, expected = Celery(set_as_current=False), [NEW_YEAR]
    peer = crontab(**fields, nowfun=lambda: expected[-1], app=app)
    for _ in range(40):
        expected.append(expected[-1] + peer.remaining_estimate(expected[-1]))
    assert coming(Timing(*read_when(crontab(**fields))), NEW_YEAR, 40) == expected[1:]


def test_a_hashed_day_exists_in_every_month_and_varies_with_the_identity():
    days = set()
    for tenant in range(300):
        timing = Timing("cron", "0 0 H 2 *", seed=seed_of("bill", str(tenant), "0 0 H 2 *"))
        days.add(next_slot(timing, NEW_YEAR).day)
    assert days == set(range(1, 29))


def test_an_interval_is_a_grid_through_its_anchor():
    anchor, week = utc("2026-03-01 10:00:00.600"), timedelta(days=7)
    timing = Timing(*read_when(week), NEW_YORK, anchor=anchor)
    assert coming(timing, anchor, 2) == [anchor + week, anchor + 2 * week]
    assert next_slot(timing, anchor + timedelta(days=8)) == anchor + 2 * week
    assert last_slot(timing, anchor - timedelta(days=1)) == anchor - week
    assert count_slots(timing, anchor - week, anchor + week, 10) == (2, False)


def test_a_fractional_interval_does_not_drift():
    timing, later = Timing(*read_when(0.1), anchor=NEW_YEAR), utc("2036-01-01")
    assert last_slot(timing, later) == later


@needs_celery(5, 7, "Celery counts an interval by the wall clock across a clock change")
@pytest.mark.parametrize("zone", ["UTC", NEW_YORK, "Asia/Kathmandu", "America/Havana"])
@pytest.mark.parametrize("seconds", [2.5, 45, 90, 600, 3600, 5400, 18000, 86400, 129600, 604800])
@pytest.mark.parametrize("anchor", ["2026-03-07 21:47:13.7", "2026-10-31 22:10:59"])
def test_relative_agrees_with_celery(zone, seconds, anchor):
    expected = [utc(anchor)]
    for _ in range(30):
        last = expected[-1].astimezone(ZoneInfo(zone))
        expected.append(expected[-1] + remaining(last, timedelta(seconds=seconds), last, True))
    timing = Timing(*read_when(seconds, relative=True), zone, anchor=expected[0])
    assert coming(timing, expected[0], 30) == expected[1:]
    assert count_slots(timing, expected[0], expected[-1], 99) == (30, False)
    assert last_slot(timing, expected[1] - timedelta(microseconds=1)) <= expected[0]


def test_relative_hours_return_to_the_hour_after_a_half_hour_change():
    zone = "Australia/Lord_Howe"
    timing = Timing("relative", "3600", zone, anchor=NEW_YEAR)
    for start in (utc("2026-04-04"), utc("2026-10-03")):
        slots = coming(timing, start, 48)
        assert sum(slot.astimezone(ZoneInfo(zone)).minute != 0 for slot in slots) <= 1
        assert all(last_slot(timing, b - timedelta(seconds=1)) == a for a, b in pairwise(slots))
        assert count_slots(timing, start, slots[-1], 100) == (48, False)


@pytest.mark.parametrize("when", ["* * * * *", 60, "FREQ=MINUTELY"])
def test_bounds_are_inclusive(when):
    start, end = utc("2026-06-01 12:00"), utc("2026-06-01 12:02")
    timing = Timing(*read_when(when), anchor=NEW_YEAR, start_at=start, end_at=end)
    assert list(slots_after(timing, NEW_YEAR)) == [start, start + timedelta(minutes=1), end]
    assert next_slot(timing, end) is None
    assert last_slot(timing, start - timedelta(microseconds=1)) is None
    assert last_slot(timing, utc("2030-01-01")) == end
    assert count_slots(timing, NEW_YEAR, utc("2030-01-01"), 3) == (3, False)
    assert count_slots(timing, NEW_YEAR, utc("2030-01-01"), 2) == (2, True)


@pytest.mark.parametrize("when", ["0 8 * * *", "1 day", "FREQ=DAILY;BYHOUR=8"])
def test_exclude_is_in_local_time(when):
    exclude = read_exclude(["2026-01-05", "* * * * sat,sun"])
    anchor = utc("2026-01-01 23:00")  # Friday the 2nd, 08:00 in Tokyo
    timing = Timing(*read_when(when), "Asia/Tokyo", anchor=anchor, exclude=exclude)
    assert next_slot(timing, anchor) == utc("2026-01-05 23:00")
    assert last_slot(timing, utc("2026-01-05 22:00")) == anchor


def test_a_five_field_exclusion_covers_the_whole_minute():
    timing = Timing("interval", "1", anchor=NEW_YEAR, exclude=("0 * * * *",))
    assert next_slot(timing, NEW_YEAR) == utc("2026-01-01 00:01")


@pytest.mark.parametrize("excluded", ["* 2 * * 0", "* 3 * * 0"])
def test_a_slot_moved_by_a_gap_is_excluded_by_either_of_its_times(excluded):
    timing = Timing("cron", "30 2 * * *", NEW_YORK, exclude=(excluded,))
    assert next_slot(timing, utc("2026-03-08")) == utc("2026-03-09 06:30")


@pytest.mark.parametrize(
    "timing",
    [
        Timing("cron", "0 0 31 2 *"),
        Timing("crontab", "0 0 30 2 1"),
        Timing("cron", "garbage"),
        Timing("cron", ""),
        Timing("cron", "* * * * *", "Mars/Olympus"),
        Timing("cron", "* * * * *", exclude=("soon",)),
        Timing("cron", "* * * * * *", exclude=("* * * * *",)),
        Timing("interval", "0.001", exclude=("* * * * *",)),
        Timing("interval", "0"),
        Timing("interval", "nan"),
        Timing("relative", "soon"),
        Timing("rrule", "garbage"),
        Timing("rrule", "FREQ=SECONDLY;BYMONTH=2;BYMONTHDAY=30"),
        Timing("local", "Custom"),
    ],
    ids=str,
)
def test_a_stored_timing_that_cannot_fire_raises(timing):
    with pytest.raises(InvalidInput):
        next_slot(timing, utc("2027-01-01"))
    with pytest.raises(InvalidInput):
        last_slot(timing, utc("2127-01-01"))


def test_a_schedule_whose_last_slots_are_excluded_just_ends():
    timing = Timing("cron", "0 9 * * *", end_at=utc("2026-02-01"), exclude=("* * * 1 *",))
    assert next_slot(timing, NEW_YEAR) is None


def test_counting_gives_up_by_effort():
    timing = Timing("cron", "* * * * * *")
    assert count_slots(timing, NEW_YEAR, utc("2027-01-01"), 10**9) == (365 * 86400, False)
    count, partial = count_slots(timing, NEW_YEAR, utc("8000-01-01"), 10**15)
    assert partial
    assert count > 365 * 86400
