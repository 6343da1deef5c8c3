"""The shape that every kind of schedule takes, and the whole numbers that it counts in.

Instants are microseconds since 1970 and ranges are half open. A *wall* time is what a zone's
clocks show, in seconds since they showed 1970; a *day* is a wall time divided by `DAY`.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple, Protocol

DAY = 86_400
MICRO = 1_000_000
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_EPOCH_ORDINAL = EPOCH.toordinal()


class Series(Protocol):
    """An ascending series of instants."""

    def first(self, low: int, high: int) -> int | None: ...

    def last(self, low: int, high: int) -> int | None: ...

    def counts(self, low: int, high: int) -> Iterator[int]:
        """Counts the instants in the range in cheap parts, so that a caller can stop early."""


def micros_of(moment: datetime) -> int:
    return (moment - EPOCH) // timedelta.resolution


def moment_of(micros: int) -> datetime:
    return EPOCH + timedelta.resolution * micros


def day_of(when: date) -> int:
    return when.toordinal() - _EPOCH_ORDINAL


def date_of(day: int) -> date:
    return date.fromordinal(day + _EPOCH_ORDINAL)


def wall_of(shown: datetime) -> int:
    return day_of(shown) * DAY + shown.hour * 3600 + shown.minute * 60 + shown.second


END_OF_TIME = micros_of(datetime(9800, 1, 1, tzinfo=UTC))


class Combined(NamedTuple):
    """Every combination of some hours, minutes and seconds, without listing them."""

    hours: tuple[int, ...]
    minutes: tuple[int, ...]
    seconds: tuple[int, ...]

    def before(self, second: int) -> int:
        """How many of the times are earlier than this one."""
        if second <= 0:
            return 0
        hours, minutes, seconds = self
        hour, minute = second // 3600, second // 60 % 60
        earlier = bisect_left(hours, hour) * len(minutes)
        if hour not in hours:
            return earlier * len(seconds)
        earlier = (earlier + bisect_left(minutes, minute)) * len(seconds)
        return earlier + bisect_left(seconds, second % 60) if minute in minutes else earlier

    def at(self, position: int) -> int:
        hours, minutes, seconds = self
        position, second = divmod(position, len(seconds))
        hour, minute = divmod(position, len(minutes))
        return hours[hour] * 3600 + minutes[minute] * 60 + seconds[second]


class ListedTimes(NamedTuple):
    seconds: Sequence[int]

    def before(self, second: int) -> int:
        return bisect_left(self.seconds, second)

    def at(self, position: int) -> int:
        return self.seconds[position]


Times = Combined | ListedTimes
MIDNIGHT = ListedTimes((0,))
