"""Reads the instants that a command is given."""

from datetime import datetime

from celery_taskq_beat.cli.output import say
from celery_taskq_beat.errors import quoted
from celery_taskq_beat.reports.wording import local_time
from celery_taskq_beat.timing.instants import read_instant


class InstantReader:
    """A time with no offset is in `zone`, and the reader says so on standard error."""

    def __init__(self, zone: str, now: datetime) -> None:
        self._zone = zone
        self._now = now

    def optional(self, field: str, text: str | None, *, is_end: bool = False) -> datetime | None:
        return None if text is None else self.read(field, text, is_end=is_end)

    def read(self, field: str, text: str, *, is_end: bool = False) -> datetime:
        """With `is_end`, a date alone takes in that whole day."""

        def tell(moment: datetime) -> None:
            shown = local_time(moment, self._zone, weekday=True)
            say(f"Read {quoted(text)} in the zone {self._zone}: {shown}.", err=True)

        return read_instant(field, text, self._zone, self._now, is_end=is_end, on_assumed_zone=tell)
