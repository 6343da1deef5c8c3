"""Backs off during an outage, and keeps its log short."""

import logging
import math
import time

from celery_taskq_beat.errors import InternalError, TaskqError
from celery_taskq_beat.model.values import cause

logger = logging.getLogger(__name__)

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0  # so that recovery is noticed promptly
_LOG_EVERY = 30.0


class Outage:
    def __init__(self) -> None:
        self._pause = 0.0
        self._logged_at = -math.inf

    def note(self, error: Exception) -> float:
        """Gives the seconds to wait before the next try."""
        if time.monotonic() - self._logged_at >= _LOG_EVERY:
            self._logged_at = time.monotonic()
            is_a_bug = isinstance(error, InternalError) or not isinstance(error, TaskqError)
            unexpected = error if is_a_bug else None
            logger.error(
                "Beat cannot go on, and keeps trying. %s", cause(error), exc_info=unexpected
            )
        self._pause = min(_LONGEST_PAUSE, 2 * self._pause or _FIRST_PAUSE)
        return self._pause

    def end(self) -> None:
        if self._pause:
            logger.warning("Beat has recovered.")
            self._pause, self._logged_at = 0.0, -math.inf
