"""An operator's hold on firing."""

from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True, slots=True)
class Pause:
    """While it is in force, the schedules, backfills and one-offs that it holds do not fire."""

    actor: str | None  # `None` holds everything
    note: str | None
    paused_at: datetime
    until: datetime | None  # `None` lasts until it is resumed

    def holds(self, actor: str) -> bool:
        return self.actor is None or self.actor == actor
