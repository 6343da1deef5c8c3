"""Holiday calendars and `roll`, from literal cases and against a walk over days."""

import random
from datetime import UTC, date, datetime, time, timedelta
from itertools import islice, takewhile
from zoneinfo import ZoneInfo

import holidays
import pytest

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.model import Timing
from celery_taskq_beat.timing.descriptions import describe
from celery_taskq_beat.timing.parsing import read_exclude, read_when
from celery_taskq_beat.timing.slots import calendar_gap, count_slots, last_slot, slots_after

DAY = timedelta(days=1)
WEEKENDS = "* * * * SAT,SUN"


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def coming(when, after, count, exclude=WEEKENDS, zone="UTC", **options):
    timing = Timing(*read_when(when), zone, exclude=read_exclude(exclude), **options)
    slots = islice(slots_after(timing, utc(after)), count)
    return [f"{slot.astimezone(ZoneInfo(zone)):%m-%d %H:%M}" for slot in slots]


@pytest.mark.parametrize(
    ("stored", "spellings"),
    [
        (
            "US",
            ["holidays:us", " Holidays : US\r\n", "\ufeffHOLIDAY:usa", "holidays:united states"],
        ),
        ("DE-BY", ["holidays:de-by", "holidays: DE BY", "holidays:de_by", "holidays:DEU / Bayern"]),
        ("GB-SCT", ["holidays:uk-sct", "holidays:United Kingdom, Scotland"]),
        ("AR-E", ["holidays:ar-e"]),
        ("GW", ["holidays:Guinea-Bissau"]),
        ("NYSE", ["holidays:nyse", "holidays: N Y S E"]),
    ],
)
def test_names_as_people_type_them(stored, spellings):
    assert read_exclude(spellings) == (f"holidays:{stored}",)


def test_every_calendar_of_the_package_has_its_name():
    for code, parts in holidays.list_supported_countries(include_aliases=False).items():
        for name in (code, *(f"{code}-{part}" for part in parts)):
            assert read_exclude(f"holidays:{name.lower()}") == (f"holidays:{name}",)
    for code in holidays.list_supported_financial():
        if code.isupper():
            assert read_exclude(f"holidays:{code}") == (f"holidays:{code}",)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("holidays:NYSEE", "Did you mean 'holidays:NYSE'"),
        ("holidays:Germny", "Did you mean 'holidays:DE'"),
        ("holidays:DE-Bayren", "Did you mean 'holidays:DE-BY'.* DE has: .*BB, BE"),
        ("holidays:DE-U", "DE has: "),
        ("holidays:NYSE-NY", "NYSE has no parts"),
        ("holidays:", "Give a country"),
        ("holidays:__class__", "is unknown"),
        ("US", "Did you mean 'holidays:US'"),
        ("holidays de-by", "Did you mean 'holidays:DE-BY'"),
    ],
)
def test_an_unknown_calendar_is_refused_with_the_nearest(item, message):
    with pytest.raises(InvalidInput, match=message):
        read_exclude(item)


def test_a_part_has_its_own_holidays_and_observed_days_count():
    assert coming("0 9 * * *", "2027-01-05 12:00", 1, "holidays:DE") == ["01-06 09:00"]
    assert coming("0 9 * * *", "2027-01-05 12:00", 1, "holidays:DE-BY") == ["01-07 09:00"]
    # 1 January 2028 is a Saturday. The government closes on the Friday, and the exchange does not.
    assert coming("0 9 * * 1-5", "2027-12-30 12:00", 1, "holidays:US") == ["01-03 09:00"]
    assert coming("0 9 * * 1-5", "2027-12-30 12:00", 1, "holidays:NYSE") == ["12-31 09:00"]


def test_years_that_a_calendar_does_not_cover():
    def gap(name, moment, zone="UTC"):
        timing = Timing("cron", "0 * * * *", zone, exclude=(f"holidays:{name}",))
        return calendar_gap(timing, utc(moment))

    assert gap("US", "2100-12-31 20:00") is None
    assert "'holidays:US' does not cover 2101" in gap("US", "2100-12-31 20:00", "Asia/Tokyo")
    assert "does not cover 1980" in gap("DE", "1980-06-01")
    assert gap("IN", "2030-06-01") is None
    assert "does not cover 2090" in gap("IN", "2090-06-01")  # The package only warns of this one.


def test_a_slot_keeps_its_wall_time_when_it_rolls_off_a_day_that_lacks_it():
    berlin = {"zone": "Europe/Berlin", "after": "2027-03-20", "count": 1}
    assert coming("30 2 28 * *", roll="next", **berlin) == ["03-29 02:30"]
    assert coming("30 2 28 * *", roll="previous", **berlin) == ["03-26 02:30"]
    assert coming("30 2 27 * *", exclude="2027-03-27", roll="next", **berlin) == ["03-28 03:00"]


@pytest.mark.parametrize("roll", ["none", "next", "previous"])
@pytest.mark.parametrize("when", ["30 23 27 * *", "FREQ=MONTHLY;BYMONTHDAY=27;BYHOUR=23"])
def test_a_slot_that_the_clocks_push_onto_an_excluded_day_still_fires(when, roll):
    # Nuuk skips the last hour of Saturday the 27th.
    nuuk = {"zone": "America/Nuuk", "exclude": "* * * * SUN", "roll": roll}
    assert coming(when, "2027-03-20", 1, **nuuk) == ["03-28 00:00"]


def test_an_excluded_day_that_starts_at_a_gaps_end_keeps_none_of_its_own_slots():
    nuuk = {"zone": "America/Nuuk", "exclude": "* * * * SUN"}
    assert coming("0 0 28 * *", "2027-03-20", 1, **nuuk) == ["04-28 00:00"]


def test_a_slot_can_roll_into_a_gap_that_ends_on_an_excluded_day():
    nuuk = {"zone": "America/Nuuk", "exclude": "* * * * FRI,SUN", "roll": "next"}
    assert coming("30 23 26 * *", "2027-03-20", 1, **nuuk) == ["03-28 00:00"]


def test_only_whole_days_roll():
    exclude = [WEEKENDS, "* 9 4 * *"]  # Monday the 4th
    assert coming("0 9,10 2,4 1 *", "2027-01-01", 2, exclude, roll="next") == [
        "01-04 10:00",
        "01-03 09:00",
    ]


@pytest.mark.parametrize("when", ["14d", "FREQ=WEEKLY;INTERVAL=2"])
def test_the_anchor_rolls_only_if_it_is_a_slot(when):
    saturday = utc("2027-01-02 10:00")
    options = {"anchor": saturday, "roll": "next"}
    assert coming(when, "2027-01-02 10:00", 1, **options) == ["01-18 10:00"]
    assert coming(when, "2027-01-01", 1, start_at=saturday, **options) == ["01-04 10:00"]


def test_an_rrules_own_dates_roll_and_its_exdates_do_not():
    rule = (
        "DTSTART;TZID=Europe/Paris:20270102T090000 RRULE:FREQ=WEEKLY;COUNT=3 "
        "EXDATE:20270109 RDATE:20270131T070000Z"
    )
    assert coming(rule, "2027-01-01", 9, roll="next") == [
        "01-04 08:00",
        "01-18 08:00",
        "02-01 07:00",
    ]


def test_bounds_apply_to_where_a_slot_lands():
    options = {"start_at": utc("2027-05-02"), "end_at": utc("2027-08-01 23:00"), "roll": "next"}
    assert coming("0 9 1 * *", "2027-01-01", 9, **options) == [
        "05-03 09:00",
        "06-01 09:00",
        "07-01 09:00",
    ]


def test_with_every_day_excluded_there_is_nowhere_to_roll():
    with pytest.raises(InvalidInput, match="never fires"):
        coming("0 9 * * *", "2027-01-01", 1, "* * * * *", roll="next")


def test_words():
    exclude = read_exclude([WEEKENDS, "holidays:de-by", "2027-12-24"])
    assert describe("cron", "0 17 L * *", exclude, "previous") == (
        "at 17:00 on the last day of the month, except on Saturday and Sunday, on DE-BY holidays "
        "and on 2027-12-24, rolled to the previous open day"
    )
    many = read_exclude([date(2027, 1, day) for day in range(1, 9)])
    assert describe("interval", "60", many) == "every minute, except on 8 dates"


# Each span of 90 days has a change of clocks or a year's end. Cairo's and Nuuk's are at midnight.
PLACES = [
    ("America/New_York", "US", None),
    ("Europe/Berlin", "DE", "BY"),
    ("Australia/Lord_Howe", "AU", "NSW"),
    ("Africa/Cairo", "EG", None),
    ("America/Nuuk", "GL", None),
    ("Pacific/Kiritimati", "NYSE", None),
]
STARTS = [date(2027, 2, 15), date(2027, 9, 1), date(2027, 11, 20), date(2028, 12, 1)]


def instant(wall, zone):
    """The first pass of a wall time, or the end of the gap that it is in."""
    while (moment := wall.replace(tzinfo=zone).astimezone(UTC)).astimezone(zone).replace(
        tzinfo=None
    ) != wall:
        wall += timedelta(minutes=1)
    return moment


@pytest.mark.parametrize("seed", range(150))
def test_rolled_slots_agree_with_a_walk_over_days(seed):
    chance = random.Random(seed)
    zone_name, code, part = PLACES[seed % len(PLACES)]
    zone, start = ZoneInfo(zone_name), chance.choice(STARTS)
    days = [start + number * DAY for number in range(-30, 120)]
    weekend, dates = chance.choice([(6, 0), (5, 6), (6,), (4,)]), chance.sample(days, 20)
    calendar = getattr(holidays, code)(subdiv=part)
    exclude = [f"* * * * {','.join(map(str, weekend))}", f"holidays:{code} {part or ''}", *dates]
    roll, step = chance.choice([("next", DAY), ("previous", -DAY)])

    def is_closed(day):
        return day.isoweekday() % 7 in weekend or day in dates or day in calendar

    def landed(wall):
        while is_closed(wall.date()):
            wall += step
        return instant(wall, zone)

    anchor = utc(f"{days[0]} 00:00") + timedelta(minutes=chance.randrange(1440))
    if (kind := chance.choice(["cron", "rrule", "interval"])) == "interval":
        length = timedelta(minutes=chance.choice([500, 1440, 3000, 10080]))
        when = length
        grid = [anchor + number * length for number in range(150 * DAY // length)]
        shown = [(slot, slot.astimezone(zone).replace(tzinfo=None, fold=0)) for slot in grid]
        slots = {landed(wall) if is_closed(wall.date()) else slot for slot, wall in shown}
    else:
        numbers = sorted(chance.sample(range(1, 32), chance.choice([1, 4, 31])))
        hours, minute = sorted(chance.sample([0, 1, 2, 3, 9, 23], 2)), chance.choice([0, 15, 30])
        on, at = (",".join(map(str, each)) for each in (numbers, hours))
        when = f"{minute} {at} {on} * *"
        if kind == "rrule":
            when = f"FREQ=MONTHLY;BYMONTHDAY={on};BYHOUR={at};BYMINUTE={minute}"
        chosen = [day for day in days if day.day in numbers]
        slots = {landed(datetime.combine(d, time(hour, minute))) for d in chosen for hour in hours}
    after, until = utc(f"{start} 00:00"), utc(f"{start + 90 * DAY} 00:00")
    expected = sorted(slot for slot in slots if after < slot <= until)
    timing = Timing(
        *read_when(when), zone_name, anchor=anchor, exclude=read_exclude(exclude), roll=roll
    )
    assert list(takewhile(until.__ge__, slots_after(timing, after))) == expected
    for position, slot in enumerate(expected):
        assert last_slot(timing, slot) == slot
        if position:
            assert last_slot(timing, slot - timedelta.resolution) == expected[position - 1]
    assert count_slots(timing, after, until, 10**6) == (len(expected), False)
