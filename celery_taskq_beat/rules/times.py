"""The times of day at which a pattern matches, as ascending seconds since midnight."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple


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


class Listed(NamedTuple):
    seconds: Sequence[int]

    def before(self, second: int) -> int:
        return bisect_left(self.seconds, second)

    def at(self, position: int) -> int:
        return self.seconds[position]


Times = Combined | Listed
MIDNIGHT = Listed((0,))
