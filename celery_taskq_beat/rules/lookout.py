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
_LONGEST_GAP = 2 * _LOOK_EVERY  # that counts as watched
_ANSWER_HOLDS = 3
_LINGER = 30  # Repeats come in groups, and the later ones need not wait again.


class Lookout:
    """It watches until each repeat has started, however long that waits for the pool.

    Times are monotonic seconds.
    """

    def __init__(self) -> None:
        self._watch_from: dict[str, float] = {}  # by attempt
        self._calm: float | None = None
        self._released_at = self._looked_at = -math.inf
        self._caught_up_at: datetime | None = None

    def expect(self, token: str, now: float, eta_in: float = 0) -> float:
        """Gives the seconds for which to hold the repeat, if nothing goes wrong meanwhile."""
        self._watch_from[token] = now + eta_in - 2 * CALM_SECONDS
        if self._is_clear(now):
            return 0
        return max(0, CALM_SECONDS - (self._calm or 0)) + _LONGEST_GAP

    def release(self, token: str, now: float) -> bool:
        """Whether the repeat, whose turn has come, may claim its fire."""
        self._released_at = now
        self._watch_from.pop(token, None)
        return self._is_clear(now)

    def forget_all(self) -> None:
        self._watch_from.clear()

    def wants_look(self, now: float) -> bool:
        if now < self._looked_at + _LOOK_EVERY:
            return False
        watch_from = min(self._watch_from.copy().values(), default=math.inf)
        if now < watch_from and now >= self._released_at + _LINGER:
            self._calm = None
            return False
        return True

    def note_answer(self, now: float, caught_up_at: datetime | None) -> None:
        """`caught_up_at` moves for as long as any worker is recording runs after an outage."""
        calm = self._calm if caught_up_at == self._caught_up_at else None
        self._calm = 0 if calm is None else calm + min(now - self._looked_at, _LONGEST_GAP)
        self._looked_at, self._caught_up_at = now, caught_up_at

    def note_outage(self, now: float) -> None:
        self._calm, self._looked_at = None, now

    def _is_clear(self, now: float) -> bool:
        return (self._calm or 0) >= CALM_SECONDS and now <= self._looked_at + _ANSWER_HOLDS
