"""What a schedule carries over from its past, which its timing alone does not tell.

Most rows carry nothing. An edit, a skip or a disable writes it, and beat clears it once it is past.
"""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

from celery_taskq_beat.errors import InvalidInput, quoted
from celery_taskq_beat.timing.series import END_OF_TIME, EPOCH, Series, micros_of

MOST_CARRIED = 500  # in each list, so that the text fits MySQL's column

Span = tuple[datetime, datetime]  # both ends included


class Carry(NamedTuple):
    owed: tuple[datetime, ...] = ()  # slots of an earlier timing that were owed when it changed
    rule_from: datetime | None = None  # the present timing has slots only after this
    last_slot: datetime | None = None  # of an earlier timing
    skipped: tuple[datetime, ...] = ()  # by `skip_next`
    passed: tuple[Span, ...] = ()  # slots that were fired or passed over before their time
    # `run_count` when it was disabled. If that has changed, a release that does not write this
    # has run it since, and `local_slot` no longer tells where it stopped.
    stopped_after_runs: int | None = None

    @property
    def text(self) -> str | None:
        """As it is stored and exported: `name=value` words, or `None` if it is empty."""
        given = ((name, value) for name, value in self._asdict().items() if value not in (None, ()))
        return " ".join(f"{name}={_written(value)}" for name, value in given) or None

    @property
    def latest(self) -> datetime:
        """The latest instant that it mentions. Later slots are not affected."""
        ends = (last for _, last in self.passed)
        return max(EPOCH, self.rule_from or EPOCH, *self.owed, *self.skipped, *ends)


def _written(value: Any, separator: str = ",") -> str:
    if isinstance(value, tuple):
        return separator.join(_written(item, "/") for item in value)
    return str(value) if isinstance(value, int) else value.isoformat().replace("+00:00", "Z")


@lru_cache(maxsize=1024)
def read_carry(text: str | None) -> Carry:
    try:
        words = (word.split("=") for word in (text or "").split())
        return Carry(**{name: _READERS[name](value) for name, value in words})
    except (ValueError, KeyError, OverflowError):
        raise InvalidInput(f"carry {quoted(text)} cannot be read. Remove it.") from None


def _instant(text: str) -> datetime:
    moment = datetime.fromisoformat(text)
    if moment.utcoffset() != EPOCH.utcoffset():
        raise ValueError(text)
    return moment


def _instants(text: str) -> tuple[datetime, ...]:
    return tuple(sorted(set(map(_instant, text.split(",")))))


def _spans(text: str) -> tuple[Span, ...]:
    pairs = (span.split("/") for span in text.split(","))
    return tuple((_instant(first), _instant(last)) for first, last in pairs)


_READERS: dict[str, Any] = {
    "owed": _instants,
    "rule_from": _instant,
    "last_slot": _instant,
    "skipped": _instants,
    "passed": _spans,
    "stopped_after_runs": int,
}


class Carrying:
    """A timing's series, plus the slots that are carried over, less those already dealt with."""

    def __init__(self, series: Series, carry: Carry) -> None:
        self._series = series
        self._owed = [micros_of(slot) for slot in carry.owed]
        self._windows: list[tuple[int, int]] = []  # in which the timing's own slots count
        start = micros_of(carry.rule_from) + 1 if carry.rule_from else 0
        singles = [(slot, slot) for slot in (*carry.owed, *carry.skipped)]
        for first, last in sorted([*singles, *carry.passed]):
            self._windows.append((start, micros_of(first)))
            start = max(start, micros_of(last) + 1)
        self._windows.append((start, END_OF_TIME))

    def first(self, low: int, high: int) -> int | None:
        each = (self._series.first(*window) for window in self._within(low, high))
        found = next((instant for instant in each if instant is not None), None)
        return min(self._owed_in(low, high if found is None else found), default=found)

    def last(self, low: int, high: int) -> int | None:
        each = (self._series.last(*window) for window in reversed(self._within(low, high)))
        found = next((instant for instant in each if instant is not None), None)
        return max(self._owed_in(low if found is None else found, high), default=found)

    def counts(self, low: int, high: int) -> Iterator[int]:
        yield len(self._owed_in(low, high))
        for window in self._within(low, high):
            yield from self._series.counts(*window)

    def _within(self, low: int, high: int) -> list[tuple[int, int]]:
        cut = ((max(start, low), min(end, high)) for start, end in self._windows)
        return [(start, end) for start, end in cut if start < end]

    def _owed_in(self, low: int, high: int) -> list[int]:
        return self._owed[bisect_left(self._owed, low) : bisect_left(self._owed, high)]
