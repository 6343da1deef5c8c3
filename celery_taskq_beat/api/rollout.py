"""Keeps from the store what a beat of an older release, still running, would get wrong."""

from collections.abc import Iterable

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.rows import ScheduleRow
from celery_taskq_beat.rules.reconcile import needs_new_beats
from celery_taskq_beat.store import beats
from celery_taskq_beat.store.link import Link


def require_beats_can_read(link: Link, rows: Iterable[ScheduleRow]) -> None:
    """An older beat leaves others' declarations alone, so those are safe."""
    is_new = (row.declaration is None and needs_new_beats(row) for row in rows)
    if any(is_new) and (old := [beat.id for beat in beats.live(link) if beat.revision is None]):
        raise InvalidInput(
            f"The beat {old[0]} runs an older release, which knows neither roll nor holiday "
            "calendars. Upgrade every beat first."
        )
