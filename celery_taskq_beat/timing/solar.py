"""Sunrise, sunset and the like at one place, worked out by `ephem` with Celery's conventions."""

import re
from collections.abc import Iterator
from datetime import UTC, timedelta
from functools import lru_cache
from typing import Any, NamedTuple

from celery_taskq_beat.errors import InvalidInput, quoted
from celery_taskq_beat.model import values
from celery_taskq_beat.timing.series import DAY, MICRO, micros_of


class _Event(NamedTuple):
    words: str
    search: str  # the method of ephem's observer
    horizon: str  # degrees:minutes
    is_twilight: bool = False  # It goes by the sun's centre, not its upper edge.


# ephem's answers for one event differ by up to this, with where its search started.
SOLAR_PRECISION = timedelta(seconds=1)
_EVENTS = {
    "dawn_astronomical": _Event("astronomical dawn", "next_rising", "-18", True),
    "dawn_nautical": _Event("nautical dawn", "next_rising", "-12", True),
    "dawn_civil": _Event("civil dawn", "next_rising", "-6", True),
    "sunrise": _Event("sunrise", "next_rising", "-0:34"),
    "solar_noon": _Event("solar noon", "next_transit", "0"),
    "sunset": _Event("sunset", "next_setting", "-0:34"),
    "dusk_civil": _Event("civil dusk", "next_setting", "-6", True),
    "dusk_nautical": _Event("nautical dusk", "next_setting", "-12", True),
    "dusk_astronomical": _Event("astronomical dusk", "next_setting", "-18", True),
}
_NUMBER = r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)"
_TYPED = re.compile(
    rf"(?:solar )?([a-z_ -]+?)(?: at)?(?: lat(?:itude)?)? {_NUMBER}"
    rf"(?: ?, ?| )(?:lon(?:gitude)?:? )?{_NUMBER}",
    re.ASCII,
)
_FIRST_WORD = re.compile(r"solar|sunrise|sunset|dawn|dusk", re.IGNORECASE)
_DAY = DAY * MICRO
_EPOCH_FOR_EPHEM = 25_567.5  # It counts days from noon on the last day of 1899.
_MOST_DRIFT = 20 * 60 * MICRO  # between the sun's midnight and the mean one
_DAYS_SEARCHED = 4 * 366  # Very near a pole, an event can miss a year.


class Solar(NamedTuple):
    """A series with at most one instant in each of the place's solar days."""

    event: str
    latitude: float
    longitude: float

    @property
    def text(self) -> str:
        latitude, longitude = map(_degrees, self[1:])
        return f"solar {self.event} at latitude {latitude}, longitude {longitude}"

    @property
    def words(self) -> str:
        north = f"{_degrees(abs(self.latitude))}° {'S' if self.latitude < 0 else 'N'}"
        east = f"{_degrees(abs(self.longitude))}° {'W' if self.longitude < 0 else 'E'}"
        return f"at {_EVENTS[self.event].words}, at {north}, {east}"

    def first(self, low: int, high: int) -> int | None:
        days = self._days(low, high)
        found = next(self._instants(days[:_DAYS_SEARCHED], low, high), None)
        if found is None and len(days) > _DAYS_SEARCHED:
            raise InvalidInput(
                f"{quoted(self.text)} does not happen in four years. "
                "Choose another event, or a place further from the pole."
            )
        return found

    def last(self, low: int, high: int) -> int | None:
        return next(self._instants(self._days(low, high)[::-1][:_DAYS_SEARCHED], low, high), None)

    def counts(self, low: int, high: int) -> Iterator[int]:
        return (1 for _ in self._instants(self._days(low, high), low, high))

    def _days(self, low: int, high: int) -> range:
        ahead = round(self.longitude / 360 * _DAY)
        return range((low + ahead - _MOST_DRIFT) // _DAY, (high + ahead + _MOST_DRIFT) // _DAY + 1)

    def _instants(self, days: range, low: int, high: int) -> Iterator[int]:
        each = (_instant_on(self, day) for day in days)
        return (instant for instant in each if instant is not None and low <= instant < high)


def looks_like_solar(text: str) -> bool:
    return _FIRST_WORD.match(text) is not None


@lru_cache(maxsize=4096)
def parse_solar(text: str) -> Solar:
    typed = _TYPED.fullmatch(text.lower().replace("\N{MINUS SIGN}", "-"))
    if not typed:
        raise InvalidInput(
            f"{quoted(text)} is not a solar schedule. Give the event, then the latitude and the "
            "longitude in degrees, as in 'solar sunrise 40.71 -74.01'. South and west are negative."
        )
    name = "solar_noon" if typed[1] == "noon" else typed[1]
    event = values.choice("The solar event", name, list(_EVENTS))
    for field, given, most in (("latitude", typed[2], 90), ("longitude", typed[3], 180)):
        if abs(float(given)) > most:
            raise InvalidInput(
                f"The {field} is {quoted(given)}. Give -{most} to {most}; the latitude comes first."
            )
    return Solar(event, float(typed[2]), float(typed[3]))


def _degrees(angle: float) -> str:
    return f"{round(angle, 8) + 0.0:.8f}".rstrip("0").rstrip(".")  # Adding 0.0 turns -0.0 into 0.0.


@lru_cache(maxsize=8192)
def _instant_on(solar: Solar, day: int) -> int | None:
    """ephem's answer varies a little with where it starts, so a day always has the same start."""
    ephem, event = _ephem(), _EVENTS[solar.event]
    observer, sun = ephem.Observer(), ephem.Sun()
    observer.lat, observer.lon = _degrees(solar.latitude), _degrees(solar.longitude)
    observer.horizon, observer.pressure = event.horizon, 0
    mean_noon = _EPOCH_FOR_EPHEM + day + 0.5 - solar.longitude / 360
    options = {"use_center": True} if event.is_twilight else {}
    start = mean_noon - (0.25 if event.search == "next_setting" else 0.75)
    try:
        found = getattr(observer, event.search)(sun, start=start, **options)
    except ephem.CircumpolarError:
        return None
    return micros_of(found.datetime().replace(tzinfo=UTC))


def _ephem() -> Any:
    try:
        import ephem
    except ImportError:
        raise InvalidInput(
            "A solar schedule needs the ephem package. Install celery-taskq-beat[solar]."
        ) from None
    return ephem
