"""Reads what is due, a page at a time, and shortly ahead of its slot where it can."""

from collections import deque
from collections.abc import Callable, Collection
from datetime import UTC, datetime, timedelta
from functools import partial

from celery_taskq_beat.store import due
from celery_taskq_beat.store.due import Lane, Look, Page, Position, Share
from celery_taskq_beat.store.engine.database import Database

_START: Position = (datetime(1000, 1, 1, tzinfo=UTC), 0)
_LAST_ID = 2**62
_ON_TIME = timedelta(seconds=5)
_BYTES_AHEAD = 12 * 1024 * 1024
_BYTES_OF_A_ROW = 1000  # without its payload


class Sweep:
    """Pages past rows that cannot be claimed, so that they hold up no others.

    In a burst it takes this beat's share of the rows first, and then whatever is left: beats that
    all started at the same end would lose most of their claims.
    """

    def __init__(
        self,
        database: Database,
        lane: Lane,
        find_share: Callable[[], Share | None],
        pending_timeout: timedelta,
    ) -> None:
        self.lane = lane
        self._database = database
        self._pending_timeout = pending_timeout
        self._find_share: Callable[[], Share | None] | None = find_share
        self._share: Share | None = None
        self._after = _START
        self._ahead: deque[Page] = deque()

    def next_page(self, now: datetime, limit: int, without_actors: Collection[str] = ()) -> Page:
        if self._ahead and len(self._ahead[0].rows) > 2 * limit:  # The broker has slowed down.
            self._ahead.clear()
            self._after = _START
        if not self._ahead:
            return self._read(now, limit, without_actors)
        return Page(self._ahead.popleft().rows, has_more=True)  # Others may have come due since.

    def read_ahead(self, moment: datetime, limit: int, has_time: Callable[[], bool]) -> None:
        """Reads now what will be due at `moment`. A row that changes meanwhile loses its claim."""
        size = 0
        while size < _BYTES_AHEAD and has_time():
            page = self._read(moment, limit, ())
            self._ahead.append(page)
            size += sum(_BYTES_OF_A_ROW + len(row.payload) for row in page.rows)
            if not page.has_more or self._after == _START:
                self._after = _START
                return

    def _read(self, now: datetime, limit: int, without_actors: Collection[str]) -> Page:
        def read(after: Position, most: int) -> Page:
            with self._database.along_indexes() as link:
                return due.page(
                    link, self.lane, now, after, most,
                    pending_timeout=self._pending_timeout, share=self._share,
                    without_actors=without_actors,
                )  # fmt: skip

        rows, has_more = read(self._after, limit)
        if not has_more:
            had_share, self._share = self._share is not None, None
            self._after = _START if had_share else (now, _LAST_ID)
            return Page(rows, had_share)
        if rows:
            self._after = (rows[-1].due_at, rows[-1].id)
        if self._find_share:
            self._share, self._find_share = self._find_share(), None
            place, beats = self._share or (0, 1)
            rows = [row for row in rows if (row.id + place) % beats == 0]
        if self._after[0] < now:
            # What has only just come due does not wait for the end of a backlog.
            on_time = (max(self._after[0], now - _ON_TIME), _LAST_ID)
            rows += read(on_time, max(1, limit // 5)).rows
        return Page(rows, True)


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
