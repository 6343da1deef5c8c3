"""Keeps from the store what a beat of an older release, still running, would get wrong."""

from collections.abc import Iterable

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.rows import ScheduleRow
from celery_taskq_beat.rules.calendars import calendars_in
from celery_taskq_beat.store import beats
from celery_taskq_beat.store.link import Link


def require_beats_can_read(link: Link, rows: Iterable[ScheduleRow]) -> None:
    """0.2.0 would ignore `roll` and fail on a calendar. It leaves others' declarations alone."""
    is_new = (
        row.declaration is None and (row.roll != "none" or calendars_in(row.exclude))
        for row in rows
    )
    if any(is_new) and (old := [beat.id for beat in beats.live(link) if beat.revision is None]):
        raise InvalidInput(
            f"The beat {old[0]} runs an older release, which knows neither roll nor holiday "
            "calendars. Upgrade every beat first."
        )
