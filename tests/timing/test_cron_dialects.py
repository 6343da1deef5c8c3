"""Cron as other programs write it: what is accepted, and that advice keeps the meaning."""

import re
from datetime import UTC, datetime, timedelta
from itertools import islice, pairwise
from zoneinfo import ZoneInfo

import pytest
from croniter import croniter

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.model import Timing
from celery_taskq_beat.rules.owed import due_time
from celery_taskq_beat.timing.descriptions import describe
from celery_taskq_beat.timing.parsing import read_exclude, read_when, seconds_first_hint
from celery_taskq_beat.timing.slots import count_slots, last_slot, slots_after

NOW = datetime(2026, 12, 30, tzinfo=UTC)


def coming(when, count, **options):
    return list(islice(slots_after(Timing(*read_when(when), **options), NOW), count))


def refusal(when, read=read_when):
    with pytest.raises(InvalidInput) as caught:
        read(when)
    return str(caught.value)


def advised(message):
    return re.findall(r"(?:write|, or) '([^']+)'", message)


def test_the_year_field():
    slots = coming("0 9 * * * 0 2027", 400, timezone="Asia/Tokyo")
    first = datetime(2027, 1, 1, 9, tzinfo=ZoneInfo("Asia/Tokyo"))
    assert slots == [first + timedelta(days) for days in range(365)]
    assert last_slot(Timing("cron", "0 9 * * * 0 2025"), NOW) == datetime(
        2025, 12, 31, 9, tzinfo=UTC
    )
    assert describe("cron", "0 9 * * * 0 2027") == "every day at 09:00 during 2027"
    assert "none of its years" in refusal("0 0 29 2 * 0 2027")
    for year in ("27", "2100", "H"):
        assert "not valid as the year. Give 1970-2099" in refusal(f"0 0 1 1 * 0 {year}")


@pytest.mark.parametrize("years", ["*", "2028,2031", "2027-2040/3", "*/4"])
def test_years_agree_with_croniter(years):
    expression = f"0 9 1 1,7 * 30 {years}"
    peer = croniter(expression, NOW)
    assert coming(expression, 4) == [peer.get_next(datetime) for _ in range(4)]


def test_an_exclusion_keeps_its_year():
    slots = coming("0 9 1 1 *", 2, exclude=read_exclude("* * 1 1 * * 2028"))
    assert [slot.year for slot in slots] == [2027, 2029]


@pytest.mark.parametrize(
    ("expression", "days", "words"),
    [
        *(
            (f"0 0 * * {last}", "01-29 02-26 03-26", "the last Friday of the month")
            for last in ("5L", "L5", "friL", "LFRI")
        ),
        ("0 0 * * 7L,MON#1", "01-04 01-31 02-01", "the 1st Monday and the last Sunday"),
        ("0 0 lw * *", "12-31 01-29 02-26", "the last weekday of the month"),
        ("0 0 */100,1-7 * MON", "01-04 02-01 03-01", "the 1st to 7th if it is a Monday"),
        ("0 0 */32,8-14 * MON", "01-11 02-01 02-08", "the 1st and 8th to 14th if it is a Monday"),
    ],
)
def test_last_and_first_days(expression, days, words):
    assert [f"{slot:%m-%d}" for slot in coming(expression, 3)] == days.split()
    assert words in describe(*read_when(expression))


@pytest.mark.parametrize(
    ("foreign", "advice"),
    [
        ("0 15 10 * * ? 2027", ["15 10 * * * 0 2027"]),
        ("0 15 10 * * ? *", ["15 10 * * *"]),
        ("0 15 10 ? * 6L 2027-2030", ["15 10 * * FRIL 0 2027-2030"]),
        ("0 15 10 ? * 6L", ["15 10 * * FRIL", "15 10 * * 6L"]),
        ("0 15 10 ? * 2-6", ["15 10 * * MON-FRI", "15 10 * * 2-6"]),
        ("0 15 10 ? * 6#3", ["15 10 * * FRI#3", "15 10 * * 6#3"]),
        ("0 15 10 ? * 0", ["15 10 * * 0"]),  # Quartz has no weekday 0.
        ("0 15 10 LW * ?", ["15 10 LW * *"]),
        ("0 12 ? * 2 2027", ["0 12 * * MON 0 2027"]),  # EventBridge
        ("0 9 * * * 2027", ["0 9 * * * 0 2027"]),
        # Spring joins the day fields with AND, steps from Monday, and passes over short months.
        ("0 0 9 13 * FRI", []),
        ("0 0 9 ? * */2", []),
        ("0 0 9 31W * ?", []),
    ],
)
def test_advice_keeps_the_meaning(foreign, advice):
    assert advised(refusal(foreign)) == advice
    assert all(read_when(each) == ("cron", each) for each in advice)


def test_hints_keep_the_meaning():
    assert advised(seconds_first_hint("cron", "0 12 ? * 2 *")) == ["0 12 * * MON"]
    assert advised(seconds_first_hint("cron", "0 0 12 * * * 2027")) == ["0 12 * * * 0 2027"]
    assert advised(refusal("0 0 12 * * ?", read_exclude)) == ["0 12 * * * 0"]


@pytest.mark.parametrize(
    "when",
    [
        *("@minutely", "@biweekly", "@semiannually", "bimonthly", "@reboot"),
        *("FREQ=BIWEEKLY", "FREQ=QUARTERLY", "FREQ=WEEKLY;BYWEEKDAY=MO", "FREQ=YEARLY;BYEASTER=0"),
    ],
)
def test_a_word_with_another_meaning_is_not_suggested(when):
    assert "Did you mean" not in refusal(when)


def test_advice_on_a_long_step_is_about_that_step():
    message = refusal("0 0 */45 * *")
    assert "only 1 would match" in message and "INTERVAL=45" in message
    assert "minute" not in message


@pytest.mark.parametrize("seconds", [3600, 5400, 7200, 10800])
@pytest.mark.parametrize("day", ["2026-04-04", "2026-10-03"])
@pytest.mark.parametrize("hour", [12, 13, 14])
def test_relative_hours_stay_on_the_hour_across_a_half_hour_change(seconds, day, hour):
    zone, anchor = "Australia/Lord_Howe", datetime.fromisoformat(f"{day} {hour}:00Z")
    timing = Timing("relative", str(seconds), zone, anchor=anchor)
    slots = list(islice(slots_after(timing, anchor), 8))
    assert {slot.astimezone(ZoneInfo(zone)).minute for slot in slots} == {0}
    assert all(last_slot(timing, b - timedelta(seconds=1)) == a for a, b in pairwise(slots))
    assert count_slots(timing, anchor, slots[-1], 100) == (8, False)
    if (seconds, day, hour) == (3600, "2026-04-04", 14):
        assert slots[0] == datetime(2026, 4, 4, 15, 30, tzinfo=UTC)


END = datetime(2027, 1, 1, 1, 0, tzinfo=UTC)


@pytest.mark.parametrize(
    ("timing", "last"),
    [
        (Timing("cron", "* * * * *", end_at=END), END),
        (Timing("cron", "0,1 * * * *", end_at=END), END),
        (Timing("interval", "60", anchor=NOW, end_at=END), END),
        (Timing(*read_when("FREQ=MINUTELY;BYSECOND=0;UNTIL=20270101T010000Z"), anchor=NOW), END),
        (Timing("cron", "* * * * * 0 2026"), END - timedelta(minutes=61)),
    ],
)
def test_the_last_slots_jitter_is_no_longer_than_the_others(timing, last):
    delays = [due_time(timing, f"report {number}", last, 300) - last for number in range(100)]
    assert timedelta(seconds=50) < max(delays) < timedelta(seconds=60)
