"""Whether one more fire may join those that are unfinished."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from celery_taskq_beat.model import Holder, NewFire, Overlap, Policy, Source

Collision = Literal["singleton", "max_pending"]
NO_RULES = Policy()
_EXTRA = frozenset({"backfill", "start"})


class Earlier(NamedTuple):
    """An unfinished fire of a schedule whose next slot may take its place."""

    id: str
    source: Source
    is_blocking: bool
    is_replaceable: bool


class Ledger:
    """Counts unfinished fires: those read under admission's locks, and those admitted since."""

    def __init__(self, policies: Mapping[str, Policy], locked_out: Collection[str] = ()) -> None:
        self.policies = policies  # only actors that have a rule
        self.locked_out = locked_out  # actors that someone else is admitting just now
        self._overlapping: dict[int, set[Source]] = {}
        self._holders: dict[tuple[str, str], Holder] = {}
        self._unfinished: Counter[str] = Counter()
        self._waiting: Counter[str] = Counter()
        self._stored: set[str] = set()

    def note(
        self,
        counts: Iterable[tuple[str, str, int]],
        overlapping: Mapping[int, set[Source]],
        holders: Mapping[tuple[str, str], Holder],
    ) -> None:
        """Adds what a query found. Where two queries differ, the one that blocks more counts."""
        unfinished, waiting = Counter[str](), Counter[str]()
        for actor, state, count in counts:
            unfinished[actor] += count
            waiting[actor] += count if state != "running" else 0
        self._unfinished |= unfinished
        self._waiting |= waiting
        self._stored |= unfinished.keys()
        self._overlapping |= overlapping
        self._holders |= holders

    def count_earlier(
        self, schedule_id: int, actor: str, earlier: Sequence[Earlier], *, replaced: bool
    ) -> None:
        """Stops counting those that a new slot would replace, or counts them again."""
        blocking = [fire for fire in earlier if fire.is_blocking]
        self._overlapping[schedule_id] = {
            fire.source for fire in blocking if not (replaced and fire.is_replaceable)
        }
        change = sum(fire.is_replaceable for fire in blocking) * (-1 if replaced else 1)
        self._unfinished[actor] += change
        self._waiting[actor] += change

    def collision(self, actor: str, *, forced: bool = False) -> Collision | None:
        policy = self.policies.get(actor, NO_RULES)
        if policy.singleton and not forced and self._unfinished[actor]:
            return "singleton"
        if policy.max_pending is not None and self._waiting[actor] >= policy.max_pending:
            return "max_pending"
        return None

    def detection_path(self, actor: str) -> str:
        """Whether a collision was with a stored fire, or with one of the same batch."""
        return "store" if actor in self._stored else "batch"

    def overlap(
        self, schedule_id: int, overlap: Overlap, source: Source
    ) -> Literal["suppress", "hold"] | None:
        others = self._overlapping.get(schedule_id)
        if overlap == "allow" or not others:
            return None
        # If either side is a backfill or a `run_at_start` fire, wait: neither may lose a slot.
        involves_backfill = source in _EXTRA or others <= _EXTRA
        return "suppress" if overlap == "skip" and not involves_backfill else "hold"

    def holder(self, actor: str, identity_key: str | None) -> Holder | None:
        """The fire that makes a call with this key a duplicate."""
        has_window = self.policies.get(actor, NO_RULES).unique_for
        return self._holders.get((actor, identity_key)) if identity_key and has_window else None

    def admit(self, fire: NewFire, now: datetime, overlap: Overlap = "allow") -> NewFire:
        """Counts the fire, and gives it back as it is to be stored."""
        if overlap != "allow" and fire.schedule_id:
            self._overlapping.setdefault(fire.schedule_id, set()).add(fire.source)
        policy = self.policies.get(fire.actor)
        if policy is None:
            return fire
        self._unfinished[fire.actor] += 1
        self._waiting[fire.actor] += 1
        if policy.unique_for is None or fire.identity_key is None:
            return fire
        self._holders[fire.actor, fire.identity_key] = Holder(fire.id, fire.task_id)
        return fire._replace(unique_until=now + policy.unique_for)
