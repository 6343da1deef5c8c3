"""Tells when a message that may be a repeat can be judged by what the store has.

Its twin may have run without the store, on any worker. That worker reports once the store is back,
so the store must first be seen to answer for a while, with no worker still catching up.
"""

import math
from datetime import datetime

from celery_taskq_beat.model import RUN_RENEWAL

# A run that began unclaimed is claimed at its first renewal, which is at most two rounds away.
CALM_SECONDS = 2 * RUN_RENEWAL.total_seconds() + 2
_LOOK_EVERY = 0.5
_LOOK_HOLDS = 2 * _LOOK_EVERY
_LINGER = 30  # Repeats come in groups, and the later ones need not wait again.


class Lookout:
    """Times are monotonic seconds."""

    def __init__(self) -> None:
        self._calm: float | None = None
        self._asked_at = self._looked_at = self._clear_at = -math.inf
        self._caught_up_at: datetime | None = None

    def expect_repeat(self, now: float) -> float:
        """Gives the seconds for which to hold it, if nothing goes wrong meanwhile."""
        if not self._is_wanted(now):
            self._calm = None
        self._asked_at = now
        return 0 if self.clears(now) else max(0, CALM_SECONDS - (self._calm or 0)) + _LOOK_HOLDS

    def clears(self, arrived_at: float) -> bool:
        return self._clear_at >= arrived_at - _LOOK_HOLDS

    def is_due(self, now: float) -> bool:
        return self._is_wanted(now) and now >= self._looked_at + _LOOK_EVERY

    def note_answer(self, now: float, caught_up_at: datetime | None) -> None:
        """`caught_up_at` moves for as long as any worker is recording runs after an outage."""
        if caught_up_at != self._caught_up_at:
            self.note_outage()
        watched = min(now - self._looked_at, _LOOK_HOLDS)  # A longer gap may hide an outage.
        self._calm = 0 if self._calm is None else self._calm + watched
        self._looked_at, self._caught_up_at = now, caught_up_at
        if self._calm >= CALM_SECONDS:
            self._clear_at = now

    def note_outage(self) -> None:
        self._calm, self._clear_at = None, -math.inf

    def _is_wanted(self, now: float) -> bool:
        return now < self._asked_at + _LINGER or not self.clears(self._asked_at)
