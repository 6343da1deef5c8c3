from datetime import UTC, datetime, timedelta
from itertools import islice
from zoneinfo import ZoneInfo

import pytest
from dateutil.rrule import rrulestr
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.model import Timing
from celery_taskq_beat.timing.parsing import read_when
from celery_taskq_beat.timing.slots import count_slots, last_slot, next_slot, slots_after

NEW_YORK = ZoneInfo("America/New_York")
LONG_AGO = datetime(1990, 1, 1, tzinfo=UTC)
ANCHOR = datetime(2027, 3, 9, 15, 17, 43, 500, tzinfo=UTC)  # a Tuesday, 10:17 in New York


def shown(text, count, after=ANCHOR, **options):
    timing = Timing(*read_when(text), NEW_YORK.key, anchor=ANCHOR, **options)
    slots = islice(slots_after(timing, after), count)
    return [f"{slot.astimezone(NEW_YORK):%Y-%m-%d %H:%M:%S}" for slot in slots]


# The examples of RFC 5545, section 3.8.5.3. Each is at 09:00 in New York. The first date is the
# DTSTART, a date keeps the year and month of the one before, and `...` means that more follow.
RFC_DATES = {
    "DAILY;COUNT=10": "19970902 03 04 05 06 07 08 09 10 11",
    "DAILY;INTERVAL=2": "19970902 04 06 08 10 12 14 16 18 20 22 24 26 28 30 1002 ...",
    "DAILY;INTERVAL=10;COUNT=5": "19970902 12 22 1002 12",
    "WEEKLY;COUNT=10": "19970902 09 16 23 30 1007 14 21 28 1104",
    "WEEKLY;INTERVAL=2;WKST=SU": "19970902 16 30 1014 28 1111 25 1209 23 19980106 20 ...",
    "WEEKLY;UNTIL=19971007T000000Z;WKST=SU;BYDAY=TU,TH": "19970902 04 09 11 16 18 23 25 30 1002",
    "WEEKLY;INTERVAL=2;UNTIL=19971224T000000Z;WKST=SU;BYDAY=MO,WE,FR": (
        "19970901 03 05 15 17 19 29 1001 03 13 15 17 27 29 31 1110 12 14 24 26 28 1208 10 12 22"
    ),
    "WEEKLY;INTERVAL=2;COUNT=8;WKST=SU;BYDAY=TU,TH": "19970902 04 16 18 30 1002 14 16",
    "MONTHLY;COUNT=10;BYDAY=1FR": "19970905 1003 1107 1205 19980102 0206 0306 0403 0501 0605",
    "MONTHLY;INTERVAL=2;COUNT=10;BYDAY=1SU,-1SU": (
        "19970907 28 1102 30 19980104 25 0301 29 0503 31"
    ),
    "MONTHLY;COUNT=6;BYDAY=-2MO": "19970922 1020 1117 1222 19980119 0216",
    "MONTHLY;BYMONTHDAY=-3": "19970928 1029 1128 1229 19980129 0226 ...",
    "MONTHLY;COUNT=10;BYMONTHDAY=2,15": "19970902 15 1002 15 1102 15 1202 15 19980102 15",
    "MONTHLY;COUNT=10;BYMONTHDAY=1,-1": "19970930 1001 31 1101 30 1201 31 19980101 31 0201",
    "MONTHLY;INTERVAL=18;COUNT=10;BYMONTHDAY=10,11,12,13,14,15": (
        "19970910 11 12 13 14 15 19990310 11 12 13"
    ),
    "MONTHLY;INTERVAL=2;BYDAY=TU": "19970902 09 16 23 30 1104 11 18 25 19980106 13 ...",
    "YEARLY;COUNT=10;BYMONTH=6,7": (
        "19970610 0710 19980610 0710 19990610 0710 20000610 0710 20010610 0710"
    ),
    "YEARLY;INTERVAL=2;COUNT=10;BYMONTH=1,2,3": (
        "19970310 19990110 0210 0310 20010110 0210 0310 20030110 0210 0310"
    ),
    "YEARLY;INTERVAL=3;COUNT=10;BYYEARDAY=1,100,200": (
        "19970101 0410 0719 20000101 0409 0718 20030101 0410 0719 20060101"
    ),
    "YEARLY;BYDAY=20MO": "19970519 19980518 19990517 ...",
    "YEARLY;BYWEEKNO=20;BYDAY=MO": "19970512 19980511 19990517 ...",
    "YEARLY;BYMONTH=3;BYDAY=TH": "19970313 20 27 19980305 12 19 26 19990304 ...",
    "MONTHLY;BYDAY=SA;BYMONTHDAY=7,8,9,10,11,12,13": "19970913 1011 1108 1213 19980110 0207 ...",
    "YEARLY;INTERVAL=4;BYMONTH=11;BYDAY=TU;BYMONTHDAY=2,3,4,5,6,7,8": (
        "19961105 20001107 20041102 ..."
    ),
    "MONTHLY;COUNT=3;BYDAY=TU,WE,TH;BYSETPOS=3": "19970904 1007 1106",
    "MONTHLY;BYDAY=MO,TU,WE,TH,FR;BYSETPOS=-2": "19970929 1030 1127 1230 19980129 0226 0330 ...",
    "WEEKLY;INTERVAL=2;COUNT=4;BYDAY=TU,SU;WKST=MO": "19970805 10 19 24",
    "WEEKLY;INTERVAL=2;COUNT=4;BYDAY=TU,SU;WKST=SU": "19970805 17 19 31",
    "MONTHLY;BYMONTHDAY=15,30;COUNT=5": "20070115 30 0215 0315 30",
}


@pytest.mark.parametrize(("rule", "endings"), RFC_DATES.items())
def test_the_dates_of_rfc_5545(rule, endings):
    dates = [endings[:8]]
    for ending in endings.removesuffix("...").split()[1:]:
        dates.append(dates[-1][: -len(ending)] + ending)
    text = f"DTSTART;TZID=America/New_York:{dates[0]}T090000\r\nRRULE:FREQ={rule}\r\n"
    slots = shown(text, len(dates) + (not endings.endswith("...")), LONG_AGO)
    assert [slot.replace("-", "") for slot in slots] == [f"{day} 09:00:00" for day in dates]


def test_the_times_and_exdate_of_rfc_5545():
    def example(rest, count):
        return shown(f"DTSTART;TZID=America/New_York:19970902T090000\n{rest}", count, LONG_AGO)

    slots = example("RRULE:FREQ=MINUTELY;INTERVAL=90;COUNT=4", 5)
    assert [slot[11:16] for slot in slots] == ["09:00", "10:30", "12:00", "13:30"]
    hours = "BYHOUR=9,10,11,12,13,14,15,16"
    slots = example(f"RRULE:FREQ=MINUTELY;INTERVAL=20;{hours}", 50)
    assert slots == example(f"RRULE:FREQ=DAILY;{hours};BYMINUTE=0,20,40", 50)
    assert slots[23:25] == ["1997-09-02 16:40:00", "1997-09-03 09:00:00"]
    assert len(example("RRULE:FREQ=DAILY;UNTIL=19971224T000000Z", 200)) == 113
    slots = example(
        "EXDATE;TZID=America/New_York:19970902T090000\nRRULE:FREQ=MONTHLY;BYDAY=FR;BYMONTHDAY=13", 4
    )
    assert [slot[:7] for slot in slots] == ["1998-02", "1998-03", "1998-11", "1999-08"]


def part(name, choices):
    chosen = st.sets(st.sampled_from(choices), min_size=1, max_size=3)
    return st.just("") | chosen.map(lambda items: f";{name}={','.join(sorted(map(str, items)))}")


@st.composite
def rules(draw):
    """Only rules that fire often: dateutil searches an empty one until the year 9999."""
    days = part("BYDAY", ["MO", "TU", "FR", "SU"])
    dates = part("BYMONTHDAY", [1, 2, 13, 28, -1, -5])
    numbered = part("BYDAY", ["1MO", "-1FR", "3SU"])
    picked = st.sampled_from([";BYDAY=MO,WE,SA;BYSETPOS=-1", ";BYDAY=MO,TU,SU;BYSETPOS=1,3"])
    by_frequency = {
        "YEARLY": days | dates | numbered | picked | part("BYWEEKNO", [1, 20, 53, -1]),
        "MONTHLY": days | dates | numbered | picked,
        "WEEKLY": days | picked,
        "DAILY": days | dates | part("BYMONTH", [1, 2, 12]),
        "HOURLY": days | st.just(";BYSETPOS=-1"),
        "MINUTELY": days,
        "SECONDLY": st.just(""),
    }
    frequency = draw(st.sampled_from(list(by_frequency)))
    intervals = [1, 3] if frequency == "YEARLY" else [1, 11, 13]
    clock = [part("BYHOUR", [0, 9, 23]), part("BYMINUTE", [0, 7, 59]), part("BYSECOND", [0, 31])]
    return "".join(
        [
            f"FREQ={frequency};INTERVAL={draw(st.sampled_from(intervals))}",
            draw(by_frequency[frequency]),
            *map(draw, clock[:2] if frequency == "SECONDLY" else clock),
            draw(st.sampled_from(["", ";COUNT=9"])),
        ]
    )


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(rule=rules(), start=st.datetimes(datetime(2020, 1, 1), datetime(2030, 1, 1)))
def test_agrees_with_dateutil(rule, start):
    if "WEEKLY" in rule and "BYSETPOS" in rule:  # dateutil counts a first week from its DTSTART
        start -= timedelta(days=start.weekday())
    text = f"DTSTART:{start:%Y%m%dT%H%M%S}\nRRULE:{rule}"
    expected = [found.replace(tzinfo=UTC) for found in islice(rrulestr(text), 12)]
    timing = Timing(*read_when(text))
    assert list(islice(slots_after(timing, LONG_AGO), 12)) == expected
    assert last_slot(timing, expected[-1] - timedelta(seconds=1)) == expected[-2]
    assert count_slots(timing, LONG_AGO, expected[-1], 99) == (len(expected), False)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("FREQ=DAILY;BYHOUR=9", ["03-10 09:00:00", "03-11 09:00:00"]),
        ("FREQ=DAILY;INTERVAL=3", ["03-12 10:17:43", "03-15 10:17:43"]),
        ("FREQ=WEEKLY;BYHOUR=9", ["03-16 09:00:00", "03-23 09:00:00"]),
        ("FREQ=WEEKLY;INTERVAL=2;BYDAY=FR", ["03-12 00:00:00", "03-26 00:00:00"]),
        ("FREQ=HOURLY;BYMINUTE=5", ["03-09 11:05:00", "03-09 12:05:00"]),
        ("FREQ=HOURLY;INTERVAL=2;BYHOUR=9", ["03-10 09:00:00", "03-11 09:00:00"]),
        ("FREQ=YEARLY;BYMONTH=6,7", ["06-01 00:00:00", "07-01 00:00:00"]),
        ("FREQ=MONTHLY;BYDAY=MO,2WE", ["03-10 00:00:00", "03-15 00:00:00"]),
    ],
)
def test_with_no_dtstart_a_rule_counts_from_the_anchor(rule, expected):
    assert shown(rule, 2) == [f"2027-{slot}" for slot in expected]


def test_count_starts_after_the_anchor():
    assert shown("FREQ=DAILY;COUNT=2", 5) == ["2027-03-10 10:17:43", "2027-03-11 10:17:43"]


@pytest.mark.parametrize(("microsecond", "days"), [(0, [9, 10]), (500, [10, 11])])
def test_count_is_met_in_full_when_the_anchor_is_start_at(microsecond, days):
    start = ANCHOR.replace(microsecond=microsecond)
    timing = Timing("rrule", "FREQ=DAILY;COUNT=2", anchor=start, start_at=start)
    assert [slot.day for slot in slots_after(timing, LONG_AGO)] == days


def test_a_rule_with_no_dtstart_can_be_backfilled():
    earlier = ANCHOR - timedelta(days=4)
    assert shown("FREQ=DAILY;INTERVAL=3", 1, earlier) == ["2027-03-06 10:17:43"]


def test_a_rules_own_zone_beats_the_schedules():
    assert shown("DTSTART:20270310T140000Z RRULE:FREQ=WEEKLY", 2) == [
        "2027-03-10 09:00:00",
        "2027-03-17 10:00:00",
    ]
    assert shown("TZID:asia/tokyo\nFREQ=DAILY;BYHOUR=9", 1) == ["2027-03-09 19:00:00"]


def test_until_a_date_includes_that_day():
    assert shown("FREQ=DAILY;BYHOUR=23;UNTIL=20270310", 5)[-1] == "2027-03-10 23:00:00"


def test_rdate_adds_and_exdate_removes():
    text = """
        RRULE:FREQ=DAILY;BYHOUR=9;UNTIL=20270313T140000Z
        EXDATE;VALUE=DATE:20270310
        EXDATE:20270311T140000Z,20270320T090000
        RDATE:20270312T090000,20270312T120000,20270320T090000,20270401
    """
    expected = ["03-12 09:00:00", "03-12 12:00:00", "03-13 09:00:00", "04-01 09:00:00"]
    assert shown(text, 9) == [f"2027-{slot}" for slot in expected]
    timing, end = Timing(*read_when(text), NEW_YORK.key), datetime(2030, 1, 1, tzinfo=UTC)
    assert count_slots(timing, ANCHOR, end, 9) == (4, False)
    assert last_slot(timing, end) == datetime(2027, 4, 1, 9, tzinfo=NEW_YORK)


def test_an_old_rule_is_not_walked_from_its_start():
    start, now = datetime(1970, 1, 1, tzinfo=UTC), datetime(2500, 1, 1, tzinfo=UTC)
    timing = Timing(*read_when("DTSTART:19700101T000000Z\nRRULE:FREQ=SECONDLY;INTERVAL=7"))
    step = timedelta(seconds=7)
    assert next_slot(timing, now) == start + ((now - start) // step + 1) * step


@pytest.mark.parametrize(
    "text",
    [
        "RRULE:FREQ=DAILY;BYHOUR=9,17",
        "\ufeffrrule: freq=daily; byhour=9, 17\r\n",
        "RRULE:FREQ=DAILY;BYHO\r\n UR=9,17",
    ],
)
def test_spelling_does_not_matter(text):
    assert read_when(text) == ("rrule", "FREQ=DAILY;BYHOUR=9,17")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("FREQ=YEARLY;BYMONTH=2;BYMONTHDAY=30", "never fires"),
        ("FREQ=SECONDLY;BYMONTH=4;BYYEARDAY=1;COUNT=2", "never fires"),
        ("FREQ=MONTHLY;BYDAY=MO;BYSETPOS=6", "never fires"),
        ("DTSTART:20270101T000000 RRULE:FREQ=HOURLY;INTERVAL=2;BYHOUR=9", "never fires"),
        ("DTSTART:20270101 RRULE:FREQ=DAILY;UNTIL=20260101", "never fires"),
        ("FREQ=DAYLY", "Did you mean 'daily'"),
        ("FREQ=DAILY;BYHOURS=9", "Did you mean 'BYHOUR'"),
        ("FREQ=DAILY;BYHOUR=24", "Give 0 to 23"),
        ("FREQ=DAILY;BYHOUR=", "Give 0 to 23"),
        ("FREQ=DAILY;BYMONTHDAY=0", "but not 0"),
        ("FREQ=DAILY;INTERVAL=0", "INTERVAL is '0'"),
        ("FREQ=DAILY;INTERVAL=99999", "at most 100 years"),
        ("FREQ=DAILY;COUNT=0", "COUNT is '0'"),
        ("FREQ=DAILY;COUNT=999999", "Lower COUNT"),
        ("FREQ=DAILY;COUNT=2;UNTIL=20280101", "Keep one"),
        ("FREQ=DAILY;FREQ=WEEKLY", "twice"),
        ("FREQ=WEEKLY;BYDAY=2MO", "needs FREQ=MONTHLY"),
        ("FREQ=MONTHLY;BYDAY=6MO", "from -5 to 5"),
        ("FREQ=DAILY;UNTIL=20270230", "not a date"),
        ("FREQ=DAILY;DTSTART=20270101", "on a line before"),
        ("DTSTART;TZID=Europe/Pari:20270101 RRULE:FREQ=DAILY", "Did you mean 'Europe/Paris'"),
        ("RRULE:FREQ=DAILY\nRRULE:FREQ=WEEKLY", "exactly one RRULE"),
        ("RRULE:FREQ=DAILY\nEXRULE:FREQ=WEEKLY", "not supported"),
    ],
)
def test_a_bad_rule_is_refused(text, message):
    with pytest.raises(InvalidInput, match=message):
        read_when(text)
