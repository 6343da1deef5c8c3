"""Gives each tick its sweeps, one for each kind of due work."""

from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial

from celery_taskq_beat.beat.sweep import Sweep
from celery_taskq_beat.store.database import Database
from celery_taskq_beat.store.due import Lane, Look, Share

LEAD = 0.6  # seconds before a burst at which its rows are read
STATIC_LANES = (Lane("schedules"), Lane("once"), Lane("backfills"))
FACTORY_LANES = (Lane("schedules", with_factory=True), Lane("backfills", with_factory=True))


class Lanes:
    def __init__(
        self, database: Database, find_share: Callable[[], Share | None], pending_timeout: timedelta
    ) -> None:
        self._new_sweep = partial(
            Sweep, database, find_share=find_share, pending_timeout=pending_timeout
        )
        self._current: list[Sweep] = []
        self._prepared: list[Sweep] = []
        self.prepared_for: datetime | None = None

    def sweeps_for(self, look: Look, *, is_in_round: bool) -> list[Sweep]:
        """Those that have read ahead, if their instant has just come. Else new ones."""
        moment, prepared = self.prepared_for, self._prepared
        if moment != look.upcoming:
            self.prepared_for, self._prepared = None, []
        is_timely = moment is not None and 0 <= (look.now - moment).total_seconds() < LEAD
        sweeps = prepared if is_timely else self._new_sweeps()
        if is_in_round:  # A round of factories reads each row once, however many ticks it lasts.
            sweeps[len(STATIC_LANES) :] = self._current[len(STATIC_LANES) :]
        self._current = sweeps
        return sweeps

    def prepare(
        self, moment: datetime, limit: int, has_time: Callable[[], bool], *, with_one_offs: bool
    ) -> None:
        sweeps = self._new_sweeps()
        for sweep in sweeps:
            if sweep.lane.queue == "schedules" or (sweep.lane.queue == "once" and with_one_offs):
                sweep.read_ahead(moment, limit, has_time)
        self.prepared_for, self._prepared = moment, sweeps

    def _new_sweeps(self) -> list[Sweep]:
        return [self._new_sweep(lane) for lane in STATIC_LANES + FACTORY_LANES]
