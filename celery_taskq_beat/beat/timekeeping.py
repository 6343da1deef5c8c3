"""Keeps stored slots true when time itself changes: the store's clock, or a zone's rules."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.model.rows import ScheduleRow
from celery_taskq_beat.rules.clock_ahead import SMALL_STEP, back_in_time
from celery_taskq_beat.rules.position import rezoned
from celery_taskq_beat.store import clock_recovery, schedules
from celery_taskq_beat.store.engine.database import Database
from celery_taskq_beat.store.engine.link import Link

logger = logging.getLogger(__name__)

_ZONE_ROUND = 3600.0
_ZONE_HORIZON = timedelta(hours=4)  # a round, and the most that new rules may move a slot


class ClockWatch:
    """Notices that the store's clock has been ahead, and undoes what can be undone."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._latest: datetime | None = None

    def recover_if_needed(self, now: datetime, *, ask_store: bool) -> bool:
        """Tells whether it did. Only the store knows what time other processes have seen."""
        reached = self._latest = max(now, self._latest or now)
        if ask_store:
            with self._database.connect() as link:
                reached = max(reached, clock_recovery.latest_stamp(link) or now)
                now = link.now() if reached > now + SMALL_STEP else now
        if reached <= now + SMALL_STEP:
            return False
        with self._database.connect() as link:
            clock_recovery.note_correction(link, clock_recovery.Correction(now, reached))
        resumed = self._recover()
        self._latest = None
        logger.error(
            "The store's clock was ahead: it had reached %s, and now shows %s. %d schedules resume "
            "from now. Slots and one-offs that fired early will not fire again.",
            f"{reached:%F %T} UTC", f"{now:%F %T} UTC", resumed,
        )  # fmt: skip
        return True

    def _recover(self) -> int:
        """Each step is safe to repeat, and what gives the fault away is mended last."""
        resumed, after_id = 0, 0
        while True:
            with self._database.transaction() as link:
                if not (ids := schedules.ids_after(link, after_id)):
                    break
                resumed, after_id = resumed + _resume(link, ids), ids[-1]
        after: str | None = ""
        while after is not None:
            with self._database.transaction() as link:
                after = clock_recovery.restamp_fires(link, after)
        with self._database.connect() as link:
            while clock_recovery.restamp_older_fires(link):
                pass
            clock_recovery.restamp_the_rest(link)
        return resumed


def _resume(link: Link, ids: Sequence[int]) -> int:
    rows = schedules.lock_readable(link, ids)
    now = link.now()
    fired, records = (
        clock_recovery.slots_fired_after(link, ids, now),
        clock_recovery.withdraw_skips(link, ids, now),
    )
    changed = []
    for row in rows:
        own = records.get(row.id, ())
        new = back_in_time(
            row,
            now,
            fired=fired.get(row.id, ()),
            skipped=[skip.slot for skip in own if skip.reason == "operator"],
            withdrawn=[skip for skip in own if skip.reason != "operator"],
        )
        changed += [new] if new != row else []
    schedules.save_state(link, changed)
    return len(changed)


class ZoneWatch:
    """Checks the coming slots against this beat's zone rules, a page at each tick.

    Planning checks a slot when it comes due. This finds those that new rules make due earlier.
    It goes round again because a beat with other rules may have written them meanwhile.
    """

    def __init__(self, database: Database, monotonic: Callable[[], float]) -> None:
        self._database = database
        self._monotonic = monotonic
        self._next_round = -math.inf
        self._after: tuple[datetime, int] | None = None

    @property
    def is_in_round(self) -> bool:
        return self._after is not None

    def step(self, now: datetime) -> bool:
        """Tells whether it moved any slot."""
        if self._after is None:
            if self._monotonic() < self._next_round:
                return False
            self._next_round, self._after = self._monotonic() + _ZONE_ROUND, (now, 0)
        with self._database.along_indexes() as link:
            rows, last = schedules.coming_in_zones(link, self._after)
        moved = [row.id for row in rows if _checked(row, now) is not row]
        if moved:
            with self._database.transaction() as link:
                locked = schedules.lock_readable(link, moved)
                schedules.save_state(link, [_checked(row, now) for row in locked])
            logger.info("Time zone rules have changed: %d slots keep their wall time", len(moved))
        self._after = last if last and last[0] < now + _ZONE_HORIZON else None
        return bool(moved)


def _checked(row: ScheduleRow, now: datetime) -> ScheduleRow:
    with suppress(InvalidInput):  # Planning reports a timing that cannot be read.
        return rezoned(row, now)
    return row
