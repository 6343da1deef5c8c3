"""Slots against a walk over real minutes, around the oddest changes of clocks."""

from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import takewhile
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_taskq_beat.model import Timing
from celery_taskq_beat.timing.slots import count_slots, last_slot, slots_after
from celery_taskq_beat.timing.zones import stretch_at

MINUTE = timedelta(minutes=1)
CHANGES = [
    ("America/New_York", "2026-03-08"),
    ("America/New_York", "2026-11-01"),
    ("Europe/Dublin", "2026-10-25"),
    ("Australia/Lord_Howe", "2026-04-04"),  # half an hour
    ("Australia/Lord_Howe", "2026-10-03"),
    ("Pacific/Apia", "2011-12-30"),  # a whole day skipped
    ("America/Sao_Paulo", "2018-11-04"),  # no midnight
    ("America/Sao_Paulo", "2018-02-18"),
    ("America/Havana", "2026-11-01"),  # two midnights
    ("America/St_Johns", "2010-11-07"),  # from 00:01 back into the day before
    ("Antarctica/Troll", "2026-03-29"),  # two hours
    ("Asia/Kathmandu", "2026-02-28"),
]
RULE_DAYS = ("SU", "MO", "TU", "WE", "TH", "FR", "SA")


@cache
def real_minutes(zone, day):
    """Each minute, what the clocks show, and what they jumped over to get there."""
    start = datetime.fromisoformat(day).replace(tzinfo=UTC) - timedelta(days=1)
    minutes, before = [], None
    for number in range(3 * 1440):
        instant = start + number * MINUTE
        shown = instant.astimezone(ZoneInfo(zone)).replace(tzinfo=None)
        jumped = range(1, (shown - before) // MINUTE) if before else ()
        minutes.append((instant, shown, [before + step * MINUTE for step in jumped]))
        before = shown
    return minutes


def matches(fields, shown):
    minutes, hours, weekdays = fields
    return shown.minute in minutes and shown.hour in hours and shown.isoweekday() % 7 in weekdays


def walk(minutes, fields, strategy, excluded):
    def wanted(shown):
        return matches(fields, shown) and not excluded(shown)

    follows_clock = strategy == "auto" and len(fields[1]) == 24
    seen = set()
    for instant, shown, jumped in minutes:
        plainly = wanted(shown) and (shown not in seen or follows_clock or strategy == "allof")
        if plainly or (not follows_clock and any(map(wanted, jumped)) and not excluded(shown)):
            yield instant
        seen.add(shown)


def some(size, likely):
    numbers = st.sampled_from(likely) | st.integers(0, size - 1)
    return st.sets(numbers, min_size=1, max_size=5) | st.just(set(range(size)))


def listed(numbers):
    return ",".join(map(str, sorted(numbers)))


def cron_text(fields):
    return "{} {} * * {}".format(*map(listed, fields))


FIELDS = st.tuples(some(60, [0, 1, 30, 59]), some(24, [0, 1, 2, 3, 23]), some(7, [0, 5, 6]))


def assert_same(timing, expected, minutes, probe):
    after, until = minutes[0][0] - timedelta(microseconds=1), minutes[-1][0]
    assert list(takewhile(until.__ge__, slots_after(timing, after))) == expected
    assert count_slots(timing, after, until, 10**6) == (len(expected), False)
    for moment, _, _ in minutes[probe::53]:
        earlier = [slot for slot in expected if slot <= moment]
        assert last_slot(timing, moment) == (earlier[-1] if earlier else None)
        assert count_slots(timing, moment, until, 10**6)[0] == len(expected) - len(earlier)


@pytest.mark.parametrize(("zone", "day"), CHANGES)
@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    fields=FIELDS,
    strategy=st.sampled_from(["auto", "skip", "firstof", "allof"]),
    exclude=st.none() | FIELDS,
    probe=st.integers(0, 52),
)
def test_cron_and_rrule_match_the_walk(zone, day, fields, strategy, exclude, probe):
    minutes = real_minutes(zone, day)
    expected = list(walk(minutes, fields, strategy, lambda at: exclude and matches(exclude, at)))
    timing = Timing("cron", cron_text(fields), zone, strategy, None, minutes[0][0], minutes[-1][0])
    timing = timing._replace(exclude=(cron_text(exclude),) if exclude else ())
    assert_same(timing, expected, minutes, probe)
    days = ",".join(RULE_DAYS[number] for number in fields[2])
    rule = f"FREQ=WEEKLY;BYDAY={days};BYHOUR={listed(fields[1])};BYMINUTE={listed(fields[0])}"
    assert_same(timing._replace(kind="rrule", expression=rule), expected, minutes, probe)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(change=st.sampled_from(CHANGES), every=st.integers(1, 200), exclude=FIELDS)
def test_intervals_with_exclusions_match_the_walk(change, every, exclude):
    minutes = real_minutes(*change)
    start, end = minutes[0][0], minutes[-1][0]
    expected = [instant for instant, shown, _ in minutes[::every] if not matches(exclude, shown)]
    timing = Timing("interval", str(every * 60), change[0], "auto", start, start, end)
    assert_same(timing._replace(exclude=(cron_text(exclude),)), expected, minutes, 0)


@pytest.mark.parametrize(
    ("zone", "year"), [("America/Boa_Vista", 2000), ("Africa/Cairo", 2010), ("Asia/Gaza", 2073)]
)
def test_changes_close_together_are_all_found(zone, year):
    start = int(datetime(year, 1, 1, tzinfo=UTC).timestamp())
    for second in range(start, start + 366 * 86400, 3600):
        shown, stretch = datetime.fromtimestamp(second, ZoneInfo(zone)), stretch_at(zone, second)
        assert (stretch.offset, stretch.repeated) == (shown.utcoffset().total_seconds(), shown.fold)
