"""Solar slots, beside Celery's own `solar`."""

from datetime import UTC, datetime, timedelta
from itertools import takewhile

import pytest
from celery.schedules import solar

from celery_taskq_beat import InvalidInput
from celery_taskq_beat.model import Timing
from celery_taskq_beat.timing.descriptions import describe
from celery_taskq_beat.timing.parsing import read_when
from celery_taskq_beat.timing.slots import count_slots, last_slot, next_slot, slots_after
from tests.support.marks import needs_celery

START, END = datetime(2027, 1, 1, tzinfo=UTC), datetime(2028, 1, 1, tzinfo=UTC)
SECOND = timedelta(seconds=1)
TWILIGHTS = [f"{a}_{b}" for a in ("dawn", "dusk") for b in ("civil", "nautical", "astronomical")]
PLACES = {"London": (51.48, 0), "Svalbard": (78.2, 15.6), "McMurdo": (-77.8, 166.7)}
PLACES["the date line"] = (-17, -180)


def celerys(event, place):
    schedule, last = solar(event, *place, nowfun=lambda: START), START
    while (found := START + schedule.remaining_estimate(last)) < END:
        yield found
        last = found + SECOND


@needs_celery(5, 7, "solar fires on polar days too")
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("event", ["sunrise", "sunset", "solar_noon", *TWILIGHTS])
def test_a_year_has_celerys_instants(app, event, place):
    timing = Timing(*read_when(solar(event, *PLACES[place])))
    ours = list(takewhile(END.__gt__, slots_after(timing, START)))
    theirs = celerys(event, PLACES[place])
    assert max(abs(one - other) for one, other in zip(ours, theirs, strict=True)) < SECOND / 4
    assert [last_slot(timing, slot - SECOND) for slot in ours[1:]] == ours[:-1]
    assert count_slots(timing, START, END, 1000) == (len(ours), False)


def test_the_polar_night_has_no_sunrise():
    first = next_slot(Timing(*read_when("solar sunrise 69.65 18.96")), START)
    assert f"{first:%F %H}" == "2027-01-15 10"


@pytest.mark.parametrize(
    "typed",
    [
        "solar dusk_civil 40.71 -74",
        " Solar  Dusk Civil 40.710, -74.0\n",
        "dusk-civil at +40.71,\N{MINUS SIGN}74",
        "solar dusk_civil at latitude 40.71, longitude -74",
        solar("dusk_civil", 40.71, -74.0),
    ],
)
def test_every_spelling_is_stored_alike(typed):
    assert read_when(typed) == ("solar", "solar dusk_civil at latitude 40.71, longitude -74")
    assert describe(*read_when(typed)) == "at civil dusk, at 40.71° N, 74° W"


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("sunset", "latitude and the longitude"),
        ("solar sunset 40,7 74,0", "latitude and the longitude"),
        ("solar sunset nan 0", "latitude and the longitude"),
        ("solar sunrize 1 2", "'sunrise'"),
        ("solar sunset 151 -33", "the latitude comes first"),
        ("solar sunset 0 1e999", "-180 to 180"),
    ],
)
def test_mistakes_are_named(typed, message):
    with pytest.raises(InvalidInput, match=message):
        read_when(typed)
