"""Reads what is due, a page at a time, and shortly ahead of its slot where it can."""

from collections import deque
from collections.abc import Callable, Collection
from datetime import UTC, datetime, timedelta
from functools import partial

from celery_taskq_beat.store import due
from celery_taskq_beat.store.due import DueKind, DuePage, Look, Position, Queue, Share
from celery_taskq_beat.store.engine.database import Database

LEAD = 0.6  # seconds before a slot at which its rows are read
FACTORY_QUEUES: tuple[Queue, ...] = ("schedules", "backfills")

_WITHOUT_FACTORY = (DueKind("schedules"), DueKind("once"), DueKind("backfills"))
_WITH_FACTORY = tuple(DueKind(queue, with_factory=True) for queue in FACTORY_QUEUES)
_START: Position = (datetime(1000, 1, 1, tzinfo=UTC), 0)
_LAST_ID = 2**62
_ON_TIME = timedelta(seconds=5)
_BYTES_AHEAD = 12 * 1024 * 1024
_BYTES_OF_A_ROW = 1000  # without its payload


class DueCursor:
    """Pages through the due rows of one kind, such as one-offs, or schedules with a factory.

    It moves past rows that cannot be claimed, so that they hold up no others. In a burst it takes
    this beat's share of the rows first, and then whatever is left: beats that all started at the
    same end would lose most of their claims.
    """

    def __init__(
        self,
        database: Database,
        kind: DueKind,
        find_share: Callable[[], Share | None],
        pending_timeout: timedelta,
    ) -> None:
        self.queue = kind.queue
        self.with_factory = kind.with_factory
        self._kind = kind
        self._database = database
        self._pending_timeout = pending_timeout
        self._find_share: Callable[[], Share | None] | None = find_share
        self._share: Share | None = None
        self._after = _START
        self._ahead: deque[DuePage] = deque()

    def next_page(self, now: datetime, limit: int, without_actors: Collection[str] = ()) -> DuePage:
        if self._ahead and len(self._ahead[0].rows) > 2 * limit:  # The broker has slowed down.
            self._ahead.clear()
            self._after = _START
        if not self._ahead:
            return self._read(now, limit, without_actors)
        return DuePage(self._ahead.popleft().rows, has_more=True)  # Others may have come due since.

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

    @property
    def pages_ahead(self) -> list[DuePage]:
        return list(self._ahead)

    def _read(self, now: datetime, limit: int, without_actors: Collection[str]) -> DuePage:
        def read(after: Position, most: int) -> DuePage:
            with self._database.along_indexes() as link:
                return due.page(
                    link, self._kind, now, after, most,
                    pending_timeout=self._pending_timeout, share=self._share,
                    without_actors=without_actors,
                )  # fmt: skip

        rows, has_more = read(self._after, limit)
        if not has_more:
            had_share, self._share = self._share is not None, None
            self._after = _START if had_share else (now, _LAST_ID)
            return DuePage(rows, had_share)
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
        return DuePage(rows, True)


class DueReader:
    """Gives each tick a cursor for every kind of due row."""

    def __init__(
        self, database: Database, find_share: Callable[[], Share | None], pending_timeout: timedelta
    ) -> None:
        self._new_cursor = partial(
            DueCursor, database, find_share=find_share, pending_timeout=pending_timeout
        )
        self._current: list[DueCursor] = []
        self._prepared: list[DueCursor] = []
        self.read_ahead_for: datetime | None = None

    def cursors_for(self, look: Look, *, are_factories_busy: bool) -> list[DueCursor]:
        """The cursors that have read ahead, if their instant has just come, or else new ones."""
        moment, prepared = self.read_ahead_for, self._prepared
        if moment != look.upcoming:
            self.read_ahead_for, self._prepared = None, []
        is_timely = moment is not None and 0 <= (look.now - moment).total_seconds() < LEAD
        cursors = prepared if is_timely else self._new_cursors()
        if are_factories_busy:  # Their rows are read once for each budget, which may span ticks.
            cursors[len(_WITHOUT_FACTORY) :] = self._current[len(_WITHOUT_FACTORY) :]
        self._current = cursors
        return cursors

    def read_ahead(
        self, moment: datetime, limit: int, has_time: Callable[[], bool], *, with_one_offs: bool
    ) -> list[DuePage]:
        """Gives the pages of schedules that have no factory."""
        cursors = self._new_cursors()
        for cursor in cursors:
            if cursor.queue == "schedules" or (cursor.queue == "once" and with_one_offs):
                cursor.read_ahead(moment, limit, has_time)
        self.read_ahead_for, self._prepared = moment, cursors
        return cursors[0].pages_ahead

    def _new_cursors(self) -> list[DueCursor]:
        return [self._new_cursor(kind) for kind in _WITHOUT_FACTORY + _WITH_FACTORY]
