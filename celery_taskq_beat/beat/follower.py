"""The chore of `taskq_follow`: when to read django-celery-beat's rows, and when to write back.

The work is on a thread of its own, so a slow or large source delays no fire. Only a beat that has
just started, or been cut off from the store, waits for it, and only for the rows that are about to
fire: they may have been disabled meanwhile, or run by the other scheduler.
"""

import logging
import math
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from celery_taskq_beat.beat.chores import ChoreResult, Situation
from celery_taskq_beat.errors import StoreError
from celery_taskq_beat.importers.following import STEP, Following
from celery_taskq_beat.model import values
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.schedules.declarations import Declarations
from celery_taskq_beat.settings import FOLLOWED
from celery_taskq_beat.store import followed
from celery_taskq_beat.store.engine.bulk import chunks
from celery_taskq_beat.store.engine.database import Database
from celery_taskq_beat.threads import close_django_connections, in_background
from celery_taskq_beat.timing.series import EPOCH

logger = logging.getLogger(__name__)

_POLL = 0.1  # seconds between looks at the source's marker
_RETRY = 1.0
_REPORT = 5.0  # seconds between signs of life, and between looks for other beats' fires
_RESCAN = 60.0  # seconds between full comparisons, which find changes that set no marker
_CLAIM_TAKES = timedelta(seconds=5)  # A fire is stamped up to this long before it can be seen.
_CATCH_UP = 10.0  # seconds without progress after which beat goes by what it last read
_LAST_WRITE = 20.0  # seconds that a stopping beat waits for its last write-back
_HORIZON = timedelta(seconds=30)  # for which beat can fire before all rows have been compared


@dataclass
class _CatchUp:
    """How far the follower is with what changed while this beat was away."""

    until: datetime
    has_due: threading.Event = field(default_factory=threading.Event)  # all that may fire by then
    has_all: threading.Event = field(default_factory=threading.Event)

    def end(self) -> None:
        self.has_all.set()
        self.has_due.set()


class Follower:
    def __init__(
        self,
        runtime: Runtime,
        database: Database,
        declarations: Declarations,
        alarm: threading.Event,
    ) -> None:
        self._alarm = alarm
        self._has_news = threading.Event()  # Schedules have changed, so the tick should look.
        self._runtime = runtime
        self._database = database
        self._following = Following(runtime, database, declarations)
        self._thread: Future[None] | None = None
        self._is_closing = threading.Event()
        self._catch_up = _CatchUp(EPOCH)
        self._seconds_in_touch = math.inf
        self._progress = 0
        self._has_fired = False
        self._has_read_all = False
        self._marker: str | None = None
        self._rescans_at = self._reports_at = -math.inf
        self._looked_for_fires_at: datetime | None = None
        self._unread: set[int] = set()
        self._unwritten: set[int] = set()
        self._error: str | None = None

    def step(self, situation: Situation) -> ChoreResult:
        self._has_fired |= situation.has_sent
        tick_ends_by = situation.look.now + self._runtime.settings.tick_deadline
        if situation.seconds_in_touch < self._seconds_in_touch:
            self._catch_up = _CatchUp(tick_ends_by + _HORIZON)
        self._seconds_in_touch = situation.seconds_in_touch
        if self._runtime.is_manual:
            self._follow()
        else:
            self._thread = self._thread or in_background(self._runtime.app, "follow", self._run)
            waited = self._wait_for(self._catch_up.has_due)
            if tick_ends_by + waited >= self._catch_up.until:
                self._wait_for(self._catch_up.has_all)
        if has_news := self._has_news.is_set():
            self._has_news.clear()
        return ChoreResult(has_moved_slots=has_news, has_more=has_news)

    def close(self) -> None:
        self._is_closing.set()
        if self._runtime.is_manual:
            self._write_last_runs()
        elif self._thread and wait([self._thread], _LAST_WRITE).not_done:
            logger.error("The latest runs are not written back: %s is not answering.", FOLLOWED)

    def _wait_for(self, event: threading.Event) -> timedelta:
        started, progress = self._runtime.monotonic(), self._progress
        while not event.wait(_CATCH_UP):
            if progress == self._progress:
                self._catch_up.end()
            progress = self._progress
        return timedelta(seconds=self._runtime.monotonic() - started)

    def _run(self) -> None:
        while True:
            self._follow()
            if self._is_closing.wait(_RETRY if self._error else _POLL):
                break
        self._write_last_runs()

    def _follow(self) -> None:
        catch_up = self._catch_up  # A turn that began earlier does not count for a new one.
        try:
            if not catch_up.has_due.is_set():
                self._read_due(catch_up)
            self._turn()
        except Exception as error:
            self._note_failure(error)
        else:
            if self._error:
                logger.info("%s is followed again.", FOLLOWED)
            self._error = None
        catch_up.end()

    def _read_due(self, catch_up: _CatchUp) -> None:
        if (changed := self._following.changed_and_due(catch_up.until)) is not None:
            self._read(changed)
            if self._unread.isdisjoint(changed):
                catch_up.has_due.set()
            self._read(self._following.changed_and_due_there())

    def _turn(self) -> None:
        time = self._runtime.monotonic()
        marker = self._following.source.marker()  # Read first: what changes later sets it again.
        is_rescan = time >= self._rescans_at
        if self._marker and marker != self._marker:
            self._read(self._following.saved_since(self._marker))
        if is_rescan or marker != self._marker:
            self._compare()
            if self._is_closing.is_set():  # It may have stopped short.
                return
            self._marker = marker
        is_report = is_rescan or time >= self._reports_at or self._error is not None
        if is_report or self._has_fired:
            self._find_unwritten(everywhere=is_rescan)
        self._write_back()
        self._read(sorted(self._unread))
        if is_rescan:
            self._rescans_at = time + _RESCAN
        if is_report:
            with self._database.connect() as link:
                followed.note_state(link, marker=marker, checked_at=link.now(), error=None)
            self._reports_at = time + _REPORT

    def _compare(self) -> None:
        following, changed = self._following, set()
        if not self._has_read_all:
            with self._database.connect() as link:
                changed.update(followed.in_doubt(link))
        for page in following.source.differences(self._database, following.basis):
            changed.update(difference.id for difference in page)
            self._progress += 1
            if self._is_closing.is_set():
                return
        self._read(sorted(changed))
        if not (self._has_read_all or self._is_closing.is_set()):
            if following.source.marker() is not None:  # Else these may be the wrong tables.
                following.delete_strays()
            self._has_read_all = True
            logger.info("Following %s: all its rows are read.", FOLLOWED)

    def _read(self, ids: Sequence[int]) -> None:
        """Closing cuts many rows short."""
        for part in chunks(ids, STEP):
            applied = self._following.apply(part)
            self._unread.difference_update(part)
            self._unread.update(applied.contested)
            self._unwritten.update(applied.unwritten)
            self._progress += 1
            if applied.has_changed:
                self._has_news.set()
                self._alarm.set()
            if self._is_closing.is_set():
                return

    def _find_unwritten(self, *, everywhere: bool) -> None:
        self._has_fired = False
        last = None if everywhere else self._looked_for_fires_at
        with self._database.connect() as link:
            now = link.now()
            self._unwritten.update(followed.unwritten(link, last and last - _CLAIM_TAKES))
        self._looked_for_fires_at = now

    def _write_back(self) -> None:
        for part in chunks(sorted(self._unwritten)):
            locked, changed = self._following.write_back(part)
            self._unwritten -= {*part} - {*locked}
            self._unread.update(changed)

    def _write_last_runs(self) -> None:
        """So that going back to the other scheduler repeats nothing."""
        try:
            self._find_unwritten(everywhere=True)
            self._write_back()
            for part in chunks(sorted(self._unread), STEP):
                self._read(part)
            self._write_back()
        except Exception as error:
            logger.error("The latest runs are not written back: %s", values.cause(error))
        else:
            if count := len(self._unwritten):
                logger.error("The latest runs of %d locked rows are not written back.", count)

    def _note_failure(self, error: Exception) -> None:
        cause = values.cause(error)
        if cause != self._error:
            logger.error(
                "%s cannot be followed, so its schedules run as they were last read. %s",
                FOLLOWED, cause, exc_info=not isinstance(error, StoreError),
            )  # fmt: skip
        self._error = cause
        if not self._runtime.is_manual:
            close_django_connections()
        with suppress(Exception), self._database.connect() as link:
            followed.note_state(link, error=cause)
