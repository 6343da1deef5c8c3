"""Reading schedules, zones and exclusions as people give them, and putting them into words."""

import math
import threading
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

import pytest
from celery import Celery
from celery.schedules import crontab, schedule, solar
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.model import Timing
from celery_taskq_beat.timing.descriptions import describe
from celery_taskq_beat.timing.parsing import (
    app_timezone,
    read_exclude,
    read_timezone,
    read_when,
    seconds_first_hint,
    seed_of,
)
from celery_taskq_beat.timing.slots import next_slot

NOW = datetime(2027, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ("\ufeff 0\u00a09  *\t* mon, Fri\r\n", ("cron", "0 9 * * MON,FRI")),
        (" @Daily ", ("cron", "@daily")),
        (90, ("interval", "90")),
        (100.0, ("interval", "100")),
        (0.25, ("interval", "0.25")),
        ("90", ("interval", "90")),
        ("90s", ("interval", "90")),
        ("Every 5 Minutes", ("interval", "300")),
        ("every hour", ("interval", "3600")),
        ("@every 1h30m", ("interval", "5400")),
        (timedelta(days=7), ("interval", "604800")),
        (schedule(30), ("interval", "30")),
        (schedule(60, relative=True), ("relative", "60")),
        (crontab(), ("crontab", "* * * * *")),
        (crontab("*/15", "9-17", "mon-fri"), ("crontab", "*/15 9-17 * * 1-5")),
        (crontab([0, 1, 5], 9, day_of_month="*/10"), ("crontab", "0,1,5 9 */10 * *")),
    ],
    ids=repr,
)
def test_what_is_stored(when, expected):
    assert read_when(when) == expected


def test_relative_applies_only_to_intervals():
    kinds = [read_when(when, relative=True)[0] for when in (60, "1h", schedule(60), crontab())]
    assert kinds == ["relative", "relative", "relative", "crontab"]


@pytest.mark.parametrize(
    ("when", "message"),
    [
        *((when, "more than 0") for when in (0, -1, "0s", timedelta(0), math.inf, schedule(0))),
        *((when, "not a duration") for when in (True, math.nan, "-5", schedule())),
        *((when, "not a schedule") for when in (None, "", b"@daily", crontab, NOW)),
        (1e-5, "too short"),
        ("daily", "Did you mean '@daily'"),
        ("@dayly", "Did you mean '@daily'"),
        ("every month", "give a cron expression"),
        ("0 9 * *", "five fields, not 4"),
        ("60 * * * *", "'60' is not valid as the minute. Give 0-59"),
        ("0 0 * * funday", "not valid as the weekday"),
        ("0 0 1,,2 * *", "not valid as the day of month"),
        ("0 0 1,15W * *", "W in a list"),
        ("*/0 * * * *", "not valid as the minute"),
        ("*/90 * * * *", "needs an interval"),
        ("H(0-99) * * * *", "not valid as the minute"),
        ("r * * * *", "Write H"),
        ("0 0 31 2 *", "never fires"),
        ("0 0 31 4,6 *", "never fires"),
        (crontab(minute=[]), "never fires"),
        ("0," * 500 + "1 * * * *", "Shorten it to 1,000"),
        ("* * * * \x00", "NUL"),
        ("0 0 12 * * ?", r"write '0 12 \* \* \*'"),
        ("30 0 9 * * mon-fri", r"write '0 9 \* \* MON-FRI 30'"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else None,
)
def test_bad_input_is_refused_with_its_mend(when, message):
    with pytest.raises(InvalidInput, match=message):
        read_when(when)


CRON_BITS = [*"*?,-/#LWHR()0157²", "31", "60", "MON", "jan"]
RULE_BITS = [
    *("FREQ=DAILY", "FREQ=YEARLY", "BYDAY=-53MO", "BYWEEKNO=53", "BYSETPOS=-1", "COUNT=2"),
    *("INTERVAL=99999", "UNTIL=99991231", "\nDTSTART:99991231", "\nDTSTART:19000101T000000Z"),
    *("\nRDATE:99991231", "\nEXDATE:19000101T000000Z", "\nTZID=", "WKST=SU", "=", ":", "\nRRULE:"),
]
CRON_FIELD = st.just("*") | st.lists(st.sampled_from(CRON_BITS), min_size=1, max_size=4).map(
    "".join
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    st.lists(CRON_FIELD, min_size=5, max_size=7).map(" ".join)
    | st.lists(st.sampled_from(RULE_BITS), max_size=4, unique=True).map(
        lambda parts: ";".join(parts).replace(";\n", "\n")
    )
    | st.text(max_size=20)
)
def test_any_text_is_refused_or_usable(text):
    for kind in ("cron", "crontab", "interval", "relative", "rrule", "local"):
        assert describe(kind, text).isprintable() or kind == "local"
    try:
        kind, expression = read_when(text)
    except InvalidInput:
        return
    assert read_when(expression) == (kind, expression)
    assert describe(kind, expression) != "not a valid schedule"
    slot = next_slot(Timing(kind, expression, anchor=NOW), NOW)
    assert slot > NOW if slot else kind == "rrule"


@pytest.mark.parametrize(
    ("expression", "advice"),
    [
        ("*/5 * * * * *", "'* * * * * */5'"),
        ("0 0 12 * * *", "'0 12 * * *'"),
        ("0 30 9 * * 1-5", "'30 9 * * 1-5'"),
        ("0 12 * * ? *", "'0 12 * * *'"),
    ],
)
def test_an_expression_that_looks_seconds_first_gets_a_hint(expression, advice):
    assert advice in seconds_first_hint("cron", expression)


@pytest.mark.parametrize("text", ["0 9 * * *", "* * * * * *", "* * * * * */5", "0 9 * * * 30"])
def test_other_expressions_get_none(text):
    assert seconds_first_hint("cron", text) is None


class Custom:
    def __init__(self, *days):
        self.days = set(days)
        self.lock = threading.Lock()
        self.check = lambda: None

    def is_due(self, last_run_at):
        return False, 60


class Zoned(crontab):
    def __init__(self, zone=None, **fields):
        super().__init__(**fields)
        if zone:
            self.tz = ZoneInfo(zone)


@pytest.mark.parametrize(
    ("make", "one", "other"),
    [
        (Custom, "mon", "tue"),
        (Zoned, "Asia/Tokyo", "Europe/Paris"),
        (lambda hour: Zoned(hour=hour), 1, 2),
        (lambda hour: crontab(hour=hour, nowfun=lambda: NOW), 1, 2),
        (lambda seconds: schedule(seconds, nowfun=lambda: NOW), 1, 2),
        (lambda latitude: solar("sunset", latitude, 0, nowfun=lambda: NOW), 1, 2),
    ],
)
def test_users_own_classes_are_described_by_their_plain_attributes(make, one, other):
    used, fresh = make(one), make(one)
    used.is_due(NOW)
    assert read_when(used)[0] == "local"
    assert read_when(used) == read_when(fresh) != read_when(make(other))


def test_a_description_holds_no_attribute_and_no_order_of_a_set():
    assert "secret" not in read_when(Custom("secret"))[1]
    assert read_when(Custom(0, 8)) == read_when(Custom(8, 0))


class PytzZone(tzinfo):
    zone = "Europe/Oslo"


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (" america/new york ", "America/New_York"),
        ("utc", "UTC"),
        (UTC, "UTC"),
        (ZoneInfo("Asia/Tokyo"), "Asia/Tokyo"),
        (PytzZone(), "Europe/Oslo"),
        (timezone(timedelta(hours=8)), "Etc/GMT-8"),
        (timezone(timedelta(hours=-5)), "Etc/GMT+5"),
    ],
)
def test_zones(value, name):
    assert read_timezone(value) == name


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("Europe/Berln", "Did you mean 'Europe/Berlin'"),
        ("new york", "Did you mean 'America/New_York'"),
        *((value, "unknown") for value in ("", "Europe", "../zone", "localtime")),
        *((value, "no IANA name") for value in (None, 3, timezone(timedelta(minutes=330)))),
    ],
)
def test_bad_zones(value, message):
    with pytest.raises(InvalidInput, match=message):
        read_timezone(value)


def test_the_apps_zone_follows_celerys_rules(monkeypatch):
    def zone(**settings):
        app = Celery(set_as_current=False)
        app.conf.update(settings)
        return app_timezone(app)

    monkeypatch.setattr("celery.utils.time.timezone.local", ZoneInfo("Asia/Seoul"))
    assert zone() == "UTC"
    assert zone(timezone="Europe/Rome", enable_utc=False) == "Europe/Rome"
    assert zone(enable_utc=False) == "Asia/Seoul"


def test_exclusions():
    assert read_exclude(None) == read_exclude([]) == ()
    for christmas in (date(2027, 12, 25), " 2027/12/25\r\n", "20271225", {"2027.12.25"}):
        assert read_exclude(christmas) == ("2027-12-25",)
    assert read_exclude("2027-1-5\n* *  * * sat\n") == ("* * * * SAT", "2027-01-05")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        *((value, "the year first") for value in ("01/02/2027", NOW, 5, [None], "weekends")),
        ("2027-02-30", "not a date"),
        ("H * * * *", "holds H"),
        ("* * 30 2 *", "never fires"),
        ([date(2027, 1, 1) + timedelta(day) for day in range(1001)], "over 1,000"),
    ],
)
def test_bad_exclusions(value, message):
    with pytest.raises(InvalidInput, match=message):
        read_exclude(value)


def test_only_h_needs_a_seed():
    for expression in ("0 9 * * THU", "@hourly", "FREQ=HOURLY;BYHOUR=9", "60"):
        assert seed_of("task", "a", expression) == ""
    assert len({seed_of(*who, "H * * * *") for who in [("a", "b"), ("a", "c"), ("ab", "")]}) == 3


@pytest.mark.parametrize(
    ("when", "words"),
    [
        ("* * * * *", "every minute"),
        ("@daily", "every day at 00:00"),
        ("*/7 * * * *", "every hour at minutes 0, 7, 14 ... 56"),
        ("15 */2 * * *", "every 2 hours at minute 15"),
        ("0 9-17 * * 1-5", "every hour from 09:00 to 17:00 on Monday to Friday"),
        ("*/15 9-17 * * *", "every 15 minutes from 09:00 to 17:59"),
        ("0 9,17 * * 7", "at 09:00 and 17:00 on Sunday"),
        ("* * * * * */5", "every 5 seconds"),
        ("*/5 * * * * *", "every second during minutes 0, 5, 10 ... 55"),
        ("0 9 * * * 30", "every day at 09:00:30"),
        ("0 22 1-7 * 6", "at 22:00 on the 1st to 7th or on Saturday"),
        (crontab(0, 22, 6, "1-7"), "at 22:00 on the 1st to 7th if it is a Saturday"),
        ("0 0 1,L 1,7 *", "at 00:00 on the 1st and last day in January and July"),
        ("0 0 15W * *", "at 00:00 on the weekday nearest the 15th of the month"),
        ("0 0 * * L5", "at 00:00 on the last Friday of the month"),
        ("H H(0-5) * * *", "every day at a hashed minute of a hashed hour (0-5)"),
        ("H * * * *", "at a hashed minute of every hour"),
        ("H/15 * * * *", "every 15 minutes (hashed start) of every hour"),
        (3600, "every hour"),
        (5400, "every 1 hour 30 minutes"),
        (0.5, "every 0.5 seconds"),
        (schedule(5400, relative=True), "every hour on the hour"),
        ("FREQ=DAILY;COUNT=3", "every day, 3 times"),
        (
            "FREQ=WEEKLY;INTERVAL=2;BYDAY=MO,WE;BYHOUR=9",
            "every 2 weeks on Monday and Wednesday at 09:00",
        ),
        (
            "DTSTART;TZID=Asia/Tokyo:20270105T083000 RRULE:FREQ=MONTHLY",
            "every month on the 5th at 08:30, from 2027-01-05, in Asia/Tokyo",
        ),
    ],
    ids=repr,
)
def test_words(when, words):
    assert describe(*read_when(when)) == words
