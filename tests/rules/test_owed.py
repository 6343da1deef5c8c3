import math
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_taskq_beat.model import Timing
from celery_taskq_beat.rules.owed import Owed, due_time, jitter_delay, owed
from celery_taskq_beat.timing.slots import slots_after

HOURLY = Timing("cron", "0 * * * *")


def at(hour, minute=0, second=0):
    return datetime(2027, 1, 1, hour, minute, second, tzinfo=UTC)


def plan(timing, first, now, catch_up, window=3600, **options):
    options = {"jitter": 0, "identity": "", "limit": 100} | options
    return owed(timing, first, now, catch_up=catch_up, window=window, **options)


@pytest.mark.parametrize(
    ("catch_up", "window", "hours", "skipped"),
    [
        ("latest", 3600, [3], 2),
        ("all", 3 * 3600, [1, 2, 3], 0),
        ("all", math.inf, [1, 2, 3], 0),
        ("all", 70 * 60, [2, 3], 1),
        ("all", 70 * 60 - 1, [3], 2),
        ("all", 60, [3], 2),
        ("none", 60, [], 3),
    ],
)
def test_hourly_with_beat_down_until_ten_past_three(catch_up, window, hours, skipped):
    expected = Owed(tuple(map(at, hours)), at(4), skipped, False)
    assert plan(HOURLY, at(1), at(3, 10), catch_up, window) == expected


def test_none_fires_every_slot_up_to_a_minute_late():
    assert plan(HOURLY, at(1), at(1, 1), "none", 60) == Owed((at(1),), at(2), 0, False)
    assert plan(HOURLY, at(1), at(1, 1, 1), "none", 60) == Owed((), at(2), 1, False)
    often = Timing("cron", "* * * * * */30")
    slots = (at(1, 4), at(1, 4, 30), at(1, 5))
    assert plan(often, at(1), at(1, 5), "none", 60) == Owed(slots, at(1, 5, 30), 8, False)


@pytest.mark.parametrize("catch_up", ["all", "latest", "none"])
def test_no_mode_fires_past_the_deadline(catch_up):
    assert plan(HOURLY, at(1), at(3, 10), catch_up, deadline=599) == Owed((), at(4), 3, False)
    assert plan(HOURLY, at(1), at(3, 10), catch_up, deadline=600).slots == (at(3),)


def test_the_limit_leaves_the_rest_owed():
    expected = Owed((at(1), at(2)), at(3), 0, False)
    assert plan(HOURLY, at(1), at(5), "all", math.inf, limit=2) == expected


def test_the_owed_slot_need_not_be_on_the_timing():
    assert plan(HOURLY, at(1, 20), at(2), "all").slots == (at(1, 20), at(2))


@pytest.mark.parametrize("timing", [Timing("cron", "* * * * * */5"), Timing("interval", "5")])
def test_a_months_backlog_is_counted_exactly(timing):
    now = at(0) + timedelta(days=30)
    expected = Owed((now,), now + timedelta(seconds=5), 30 * 17280, False)
    assert plan(timing, at(0), now, "latest") == expected


def test_the_count_of_a_vast_backlog_is_marked_partial():
    now = at(0) + timedelta(days=9000)
    result = plan(HOURLY, at(0), now, "latest")
    assert (result.slots, result.partial) == ((now,), True)
    assert 24 < result.skipped < 9000 * 24


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(
    catch_up=st.sampled_from(["all", "latest", "none"]),
    window=st.sampled_from([0, 20, 60, 200, 1000, math.inf]),
    deadline=st.sampled_from([math.inf, 10, 60, 300]),
    jitter=st.sampled_from([0, 30, 500]),
    limit=st.integers(0, 12),
    late=st.integers(-5, 130) | st.integers(0, 1800),
    end=st.sampled_from([None, at(0), at(0, 9)]),
)
def test_agrees_with_judging_each_slot(catch_up, window, deadline, jitter, limit, late, end):
    timing, now = Timing("cron", "0-3,7-20 * * * *", end_at=end), at(0) + timedelta(seconds=late)
    slots = [at(0), *islice(slots_after(timing, at(0)), 30)]
    lateness = {slot: (now - due_time(timing, "x", slot, jitter)).total_seconds() for slot in slots}
    due = [slot for slot in slots if lateness[slot] >= 0]
    inside = [slot for slot in due if lateness[slot] <= window]
    chosen = {"all": inside or due[-1:], "latest": due[-1:], "none": inside}[catch_up]
    chosen = [slot for slot in chosen if lateness[slot] <= deadline]
    left = [*chosen[limit:], *slots[len(due) :], None]
    options = {"jitter": jitter, "identity": "x", "limit": limit, "deadline": deadline}
    assert plan(timing, at(0), now, catch_up, window, **options) == Owed(
        tuple(chosen[:limit]), left[0], len(due) - len(chosen), False
    )


def test_a_jittered_slot_fires_at_its_due_time_and_not_before():
    due = due_time(HOURLY, "report", at(15), 120)
    assert at(15) < due <= at(15, 2)
    options = {"jitter": 120, "identity": "report"}
    just_before = due - timedelta(microseconds=1)
    assert plan(HOURLY, at(15), just_before, "none", 0, **options) == Owed((), at(15), 0, False)
    assert plan(HOURLY, at(15), due, "none", 0, **options) == Owed((at(15),), at(16), 0, False)


def test_jitter_is_the_same_in_every_process_and_release():
    assert jitter_delay("report", at(15), None, 120) == timedelta(microseconds=84_241_189)


@pytest.mark.parametrize(("jitter", "span"), [(100, 100), (86400, 3600)])
def test_jitter_spreads_evenly_and_stops_short_of_the_next_slot(jitter, span):
    delays = [
        jitter_delay(f"sync {n}", at(1), at(2), jitter).total_seconds() for n in range(10_000)
    ]
    assert 0 <= min(delays) <= max(delays) < span
    tenths = Counter(int(delay * 10 / span) for delay in delays)
    assert all(900 < tenths[tenth] < 1100 for tenth in range(10))


def test_jitter_differs_from_slot_to_slot():
    assert len({jitter_delay("report", at(hour), None, 60) for hour in range(24)}) == 24
