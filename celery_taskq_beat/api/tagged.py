"""Enables, disables or deletes every schedule that has a tag: all of them, or none."""

from collections.abc import Callable, Iterator
from datetime import datetime

from celery import Celery

from celery_taskq_beat.api.handle import require_not_code_owned
from celery_taskq_beat.errors import NotFound, quoted
from celery_taskq_beat.fires.calls import name_of
from celery_taskq_beat.model import values
from celery_taskq_beat.model.rows import ScheduleRow
from celery_taskq_beat.rules import edits
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import schedules
from celery_taskq_beat.store.engine.bulk import chunks
from celery_taskq_beat.store.engine.link import Link

OnProgress = Callable[[int], None]


class Tagged:
    """The schedules that have the tag now. Each method counts those that it changed."""

    def __init__(self, tag: str, actor: str | None = None, *, app: Celery | None = None) -> None:
        self._runtime = Runtime.of(app)
        self._tag = values.tag("tag", tag)
        with self._runtime.reading() as link:
            self.identities = schedules.with_tag(link, self._tag, actor and name_of(actor))
        if not self.identities:
            of = f" of {quoted(actor)}" if actor else ""
            raise NotFound(f"No schedule{of} has the tag {quoted(tag)}. Letter case counts.")

    def enable(self, on_progress: OnProgress, *, catch_up: bool = False) -> int:
        def edit(row: ScheduleRow, now: datetime) -> ScheduleRow | None:
            is_needed = not row.retired and (row.disabled_by or row.consecutive_failures)
            return edits.enabled(row, now, catch_up=catch_up) if is_needed else None

        return self._edit(edit, on_progress)

    def disable(self, note: str | None, on_progress: OnProgress) -> int:
        """One that an operator has disabled already keeps its own note."""
        note = values.optional(values.text, "note", note)

        def edit(row: ScheduleRow, now: datetime) -> ScheduleRow | None:
            is_needed = row.disabled_by != "operator"
            return edits.disabled(row, "operator", note, now) if is_needed else None

        return self._edit(edit, on_progress)

    def delete(self, on_progress: OnProgress) -> int:
        deleted = 0
        with self._runtime.writing() as link:
            for rows in self._locked(link, on_progress):
                for row in rows:
                    require_not_code_owned(row)
                schedules.delete(link, [row.id for row in rows])
                deleted += len(rows)
        return deleted

    def _edit(
        self, edit: Callable[[ScheduleRow, datetime], ScheduleRow | None], on_progress: OnProgress
    ) -> int:
        changed = 0
        with self._runtime.writing() as link:
            for rows in self._locked(link, on_progress):
                now = link.now()
                edited = [new for row in rows if (new := edit(row, now))]
                schedules.save(link, edited)
                changed += len(edited)
        return changed

    def _locked(self, link: Link, on_progress: OnProgress) -> Iterator[list[ScheduleRow]]:
        done = 0
        for part in chunks(self.identities):
            rows = schedules.by_identity(link, part, lock=True).values()
            yield [row for row in rows if self._tag in row.tags]
            done += len(part)
            on_progress(done)
