"""The manual's recipes fire on the days that it says."""

from datetime import date
from zoneinfo import ZoneInfo

import pytest

from celery_taskq_beat import create_schedule
from tests.docs.pages import ROOT, run_examples
from tests.support.beats import scratch_beat

beat = scratch_beat("2027-01-01")


@pytest.fixture
def recipes(app, beat):
    return run_examples(ROOT / "docs/recipes.md", app=app)


def shown(fired, name, zone):
    slots = [task.slot.astimezone(ZoneInfo(zone)) for task in fired if task.name == name]
    (time,) = {f"{slot:%H:%M}" for slot in slots}
    return time, " ".join(f"{slot:%m-%d}" for slot in slots)


def test_the_first_and_last_business_day(beat, recipes):
    fired = beat.advance_to("2028-01-01")
    assert shown(fired, "open", "America/New_York") == (
        "09:00",
        "01-04 02-01 03-01 04-01 05-03 06-01 07-01 08-02 09-01 10-01 11-01 12-01",
    )
    assert shown(fired, "close", "America/New_York") == (
        "17:00",
        "01-29 02-26 03-31 04-30 05-28 06-30 07-30 08-31 09-30 10-29 11-30 12-30",
    )


def test_billing_on_the_anniversary(beat, recipes):
    for day in (15, 29, 30):
        recipes["bill_monthly"](f"day {day}", date(2027, 1, day), "Asia/Tokyo")
    fired = beat.advance_to("2027-05-02")
    assert shown(fired, "acme", "Europe/Berlin") == ("09:00", "02-28 03-31 04-30")
    assert shown(fired, "day 15", "Asia/Tokyo") == ("09:00", "02-15 03-15 04-15")
    assert shown(fired, "day 29", "Asia/Tokyo") == ("09:00", "02-28 03-29 04-29")
    assert shown(fired, "day 30", "Asia/Tokyo") == ("09:00", "02-28 03-30 04-30")
    beat.clock.advance(days=62)
    assert shown(beat.advance(0), "acme", "Europe/Berlin") == ("09:00", "05-31 06-30")


def test_yearly_billing_from_a_leap_day(recipes):
    rule = "FREQ=YEARLY;BYMONTH=2;BYMONTHDAY=29,-1;BYSETPOS=1;BYHOUR=9"
    slots = create_schedule(recipes["books"], rule, name="yearly", args=["x"]).next_slots(3)
    assert [f"{slot:%F}" for slot in slots] == ["2027-02-28", "2028-02-29", "2029-02-28"]


def test_every_other_week(beat, recipes):
    options = {"timezone": "Europe/London", "exclude": "holidays:GB-ENG", "roll": "previous"}
    create_schedule(recipes["books"], recipes["payday"], name="rolled", args=["x"], **options)
    assert shown(beat.advance_to("2027-04-20"), "payroll", "Europe/London") == (
        "09:00",
        "01-08 01-22 02-05 02-19 03-05 03-19 04-02 04-16",
    )
    beat.clock.set("2028-03-20")
    beat.advance(0)
    fired = beat.advance_to("2028-05-01")  # 14 April is Good Friday.
    assert shown(fired, "rolled", "Europe/London") == ("09:00", "03-31 04-13 04-28")
