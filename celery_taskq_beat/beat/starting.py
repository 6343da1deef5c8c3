"""What a beat does once, after it has started: `run_at_start`, and a check of holiday calendars."""

import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.model.rows import ScheduleRow
from celery_taskq_beat.rules.calendar_changes import on_todays_calendar
from celery_taskq_beat.store import backfills, beats, schedules
from celery_taskq_beat.store.engine.database import Database
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.timing.calendars import package_version

logger = logging.getLogger(__name__)


class StartFires:
    """Gives each `run_at_start` schedule a fire, unless a beat with the same declarations was live.

    A beat that was killed looks live until its lease ends. So the answer may take that long: it
    is no as soon as one of those beats shows a sign of life, and yes when all have lapsed.
    """

    def __init__(self, database: Database, fingerprint: str) -> None:
        self._database = database
        self._fingerprint = fingerprint
        self._is_settled = False
        self._found_at_start: dict[str, datetime] | None = None

    def note_peers(self, heartbeat: Callable[[Link], None]) -> None:
        """Sends the first heartbeat under a lock, so that of two new beats one is the first."""
        if self._found_at_start is not None:
            return
        with self._database.transaction() as link:
            beats.read_tenancy(link, lock=True)
            peers = [beat for beat in beats.live(link) if beat.fingerprint == self._fingerprint]
            # If the commit's answer is lost, the next try must not take this beat for a peer.
            self._found_at_start = {beat.id: beat.seen_at for beat in peers}
            heartbeat(link)

    def add_if_due(self) -> None:
        if self._is_settled or (peers := self._found_at_start) is None:
            return
        with self._database.connect() as link:
            live = {beat.id for beat in beats.live(link)}
            # A beat that has left in order has no row, and was alive too.
            self._is_settled = bool(peers) and beats.last_seen(link, list(peers)) != peers
            is_applied = beats.read_tenancy(link).fingerprint == self._fingerprint
        if self._is_settled or live & peers.keys() or not is_applied:
            return
        with self._database.transaction() as link:
            added = backfills.add_start_fires(link)
        self._is_settled = True
        if added:
            logger.info("Schedules that run at beat's start: %d", added)


class CalendarCheck:
    """After an upgrade of `holidays`, puts stored slots where it has them, a page at each tick.

    Planning checks a slot when it comes due. This finds those that are now due earlier.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._version = package_version()
        self._after_id: int | None = 0 if self._version else None

    @property
    def is_running(self) -> bool:
        return self._after_id is not None

    def step(self, now: datetime) -> bool:
        """Tells whether it moved any slot."""
        if self._after_id is None:
            return False
        with self._database.connect() as link:
            if beats.checked_holidays_version(link) == self._version:
                self._after_id = None
                return False
            chosen, following = schedules.with_calendars(link, self._after_id)
        moved = []
        if chosen:
            with self._database.transaction() as link:
                rows = schedules.lock_readable(link, chosen)
                moved = [new for row in rows if (new := _checked(row, now)) is not row]
                schedules.save_state(link, moved)
        if moved:
            logger.info("Holiday calendars have changed: %d slots were moved", len(moved))
        self._after_id = following
        if self._after_id is None:
            with self._database.connect() as link:
                beats.note_holidays_version(link, self._version)
        return bool(moved)


def _checked(row: ScheduleRow, now: datetime) -> ScheduleRow:
    with suppress(InvalidInput):  # Planning reports a timing that cannot be read.
        return on_todays_calendar(row, now)
    return row
