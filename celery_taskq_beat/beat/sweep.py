"""One pass over what is due in a lane."""

from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from typing import Any

from celery_taskq_beat.store import due
from celery_taskq_beat.store.due import Lane, Position, Share
from celery_taskq_beat.store.link import Link

_START: Position = (datetime(1000, 1, 1, tzinfo=UTC), 0)
_LAST_ID = 2**62
_ON_TIME = timedelta(seconds=5)


class Sweep:
    """Pages past rows that cannot be claimed, so that they hold up no others.

    In a burst it takes this beat's share of the rows first, and then whatever is left: beats that
    all started at the same end would lose most of their claims.
    """

    def __init__(self, lane: Lane, share: Share | None, pending_timeout: timedelta) -> None:
        self.lane = lane
        self.has_more = False
        self._pending_timeout = pending_timeout
        self._unused_share = share
        self._share: Share | None = None
        self._after = _START

    def next_rows(
        self, link: Link, now: datetime, limit: int, without_actors: Collection[str] = ()
    ) -> list[Any]:
        def read(after: Position, most: int) -> due.Page:
            return due.page(
                link, self.lane, now, after, most,
                pending_timeout=self._pending_timeout, share=self._share,
                without_actors=without_actors,
            )  # fmt: skip

        rows, self.has_more = read(self._after, limit)
        if not self.has_more:
            self.has_more = self._share is not None
            self._after = _START if self._share else (now, _LAST_ID)
            self._share = None
            return rows
        if rows:
            self._after = (rows[-1].due_at, rows[-1].id)
        if self._unused_share:
            place, beats = self._share = self._unused_share
            self._unused_share = None
            rows = [row for row in rows if (row.id + place) % beats == 0]
        # What has only just come due does not wait for the end of a backlog.
        on_time = (max(self._after[0], now - _ON_TIME), _LAST_ID)
        return rows + read(on_time, max(1, limit // 5)).rows
