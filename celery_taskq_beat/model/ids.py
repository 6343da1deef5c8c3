"""Fire ids: version 7 UUIDs, so that history is in the order of its primary key."""

import os
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import chain, count, repeat

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LAST_NUMBER = 0x3FFF
_sequence = count()


def id_floor(moment: datetime) -> str:
    """Text that sorts before every id made at `moment` or later, and after all earlier ones."""
    milliseconds, microseconds = divmod(max(0, (moment - _EPOCH) // timedelta.resolution), 1000)
    return f"{milliseconds >> 16:08x}-{milliseconds & 0xFFFF:04x}-7{microseconds:03x}-"


def fire_ids(now: datetime) -> Iterator[str]:
    """The time, then a count that keeps one instant's ids in order, then 48 random bits."""
    prefix = id_floor(now)
    # Reading random bytes releases the GIL, so they are read in bulk.
    for size in chain([1], repeat(512)):
        noise = os.urandom(6 * size).hex()
        for start in range(0, len(noise), 12):
            number = next(_sequence) & _LAST_NUMBER
            yield f"{prefix}{0x8000 | number:x}-{noise[start : start + 12]}"
            if number == _LAST_NUMBER:  # The count starts over, and carries into the time.
                now += timedelta.resolution
                prefix = id_floor(now)
