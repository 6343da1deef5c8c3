"""How much of a tick a payload factory may spend. All times are seconds."""

from typing import NamedTuple


class Grant(NamedTuple):
    seconds: float
    is_full: bool  # outliving it is the factory's own fault


class Budget(NamedTuple):
    tick_deadline: float
    factory_timeout: float

    @property
    def funded(self) -> float:
        return self.tick_deadline * 0.9

    @property
    def minimum_grant(self) -> float:
        return min(self.factory_timeout, self.funded / 4)

    def grant(self, spent: float) -> Grant | None:
        """What a factory gets once `spent` of the tick has gone; `None` if it must wait."""
        seconds = min(self.factory_timeout, round(self.funded - spent, 6))
        if seconds < round(self.minimum_grant, 6) and seconds != self.factory_timeout:
            return None
        return Grant(seconds, is_full=spent == 0 or seconds == self.factory_timeout)
