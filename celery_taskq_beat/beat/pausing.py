"""Beat's part in a pause: parking the rows that it holds, and releasing them afterwards.

`store.pauses` says why rows are parked.
"""

import logging
from collections.abc import Sequence
from typing import TypeVar

from celery_taskq_beat.beat.chores import ChoreResult, Situation
from celery_taskq_beat.model.rows import OneOffRow, ScheduleRow
from celery_taskq_beat.store import due, one_offs, pauses
from celery_taskq_beat.store.due import Queue
from celery_taskq_beat.store.engine.database import Database

logger = logging.getLogger(__name__)

DueRow = TypeVar("DueRow", bound=ScheduleRow | OneOffRow)


class PauseKeeper:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._was_all_paused = False

    def step(self, situation: Situation) -> ChoreResult:
        """Releases a page of the rows whose pause has ended."""
        look = situation.look
        if look.is_all_paused != self._was_all_paused:
            self._was_all_paused = look.is_all_paused
            if look.is_all_paused:
                logger.warning("Everything is paused. `celery taskq resume` ends the pause.")
            else:
                logger.info("The pause of everything has ended.")
        if not look.has_rows_to_release:
            return ChoreResult()
        with self._database.transaction() as link:
            released = pauses.release_some(link)
        return ChoreResult(has_moved_slots=True, has_more=released > 0)

    def without_paused(self, queue: Queue, rows: Sequence[DueRow]) -> list[DueRow]:
        """Parks the rows of paused actors, and gives the others."""
        with self._database.connect() as link:
            held = pauses.held_among(link, {row.actor for row in rows})
        if held:
            self._park(queue, [row for row in rows if row.actor in held])
        return [row for row in rows if row.actor not in held]

    def _park(self, queue: Queue, rows: Sequence[ScheduleRow | OneOffRow]) -> None:
        """A row that is locked or has changed is met again at the next tick."""
        with self._database.transaction() as link:
            places = pauses.lock_for_parking(link, {row.actor for row in rows})
            rows = [row for row in rows if row.actor in places]
            if queue == "once":
                keys = [row.run_key for row in rows if isinstance(row, OneOffRow)]
                versions = one_offs.lock(link, keys)
            else:
                versions = dict(due.lock(link, queue, [row.id for row in rows]))
            won = [row for row in rows if versions.get(row.id) == row.version]
            due.park(link, queue, [(row.id, places[row.actor]) for row in won])
