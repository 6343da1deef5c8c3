"""What a claim does with each due one-off."""

from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta

from celery_taskq_beat.events import Event, about_fire
from celery_taskq_beat.model import Call, Holder, NewFire, Skip
from celery_taskq_beat.rows import OnceRow
from celery_taskq_beat.rules.admission import Ledger
from celery_taskq_beat.rules.outcome import SUPPRESSIONS


class OnceOutcome:
    """A one-off fires, or waits. Only a taken idempotency key removes it without a fire."""

    def __init__(
        self,
        ledger: Ledger,
        now: datetime,
        fire_ids: Iterator[str],
        retry_delay: timedelta,
        taken_keys: Mapping[str, Holder],
    ) -> None:
        self.claimed: list[int] = []
        self.fires: list[tuple[NewFire, Call]] = []
        self.waits: list[tuple[int, datetime, str]] = []
        self.skips: list[Skip] = []
        self.events: list[Event] = []
        self.full_actors: set[str] = set()
        self._ledger = ledger
        self._now = now
        self._fire_ids = fire_ids
        self._retry_at = now + retry_delay
        self._taken_keys = taken_keys

    def decide(self, row: OnceRow, call: Call | str) -> None:
        """`call` is text if there is none, and then says why."""
        ledger, actor = self._ledger, row.actor
        fire = NewFire(
            next(self._fire_ids), row.task_id, actor, "once", row.run_at, row.run_at, row.payload,
            None, None, row.run_key, row.identity_key, None, row.idempotency_key, row.tags,
        )  # fmt: skip
        if row.idempotency_key and (holder := self._taken_keys.get(row.idempotency_key)):
            self.claimed.append(row.id)
            self._skip(fire, holder)
        elif isinstance(call, str):
            self.waits.append((row.id, self._retry_at, call))
            if call != row.error:
                self.events.append(about_fire("cron fire failed", fire, error=call))
        elif collision := ledger.collision(actor):
            if actor not in self.full_actors:
                self.full_actors.add(actor)
                path = ledger.detection_path(actor)
                self.events.append(about_fire(SUPPRESSIONS[collision], fire, detection_path=path))
        elif holder := ledger.holder(actor, row.identity_key):
            reason = f"It waits, because task {holder.task_id} has its identity key (unique_for)."
            self.waits.append((row.id, self._retry_at, reason))
        else:
            self.claimed.append(row.id)
            self.fires.append((ledger.admit(fire, self._now), call))

    def yield_keys(self, holders: Mapping[str, Holder]) -> None:
        """Drops the fires whose idempotency key went to another one after all."""
        candidates, self.fires = self.fires, []
        for fire, call in candidates:
            holder = holders.get(fire.idempotency_key or "")
            if holder and holder.fire_id != fire.id:
                self._skip(fire, holder)
            else:
                self.fires.append((fire, call))

    def _skip(self, fire: NewFire, holder: Holder) -> None:
        detail = f"Task {holder.task_id} has its idempotency key."
        self.skips.append(
            Skip(fire.actor, None, None, fire.run_key, fire.slot, "duplicate", detail=detail)
        )
