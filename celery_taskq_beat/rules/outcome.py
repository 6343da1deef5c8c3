"""What a claim does with the slots that each of its schedules owes."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from celery_taskq_beat.events import Event, EventName, about_schedule
from celery_taskq_beat.model import Call, NewFire, Skip, SkipReason, Source
from celery_taskq_beat.rows import Progress, ScheduleRow
from celery_taskq_beat.rules import failures
from celery_taskq_beat.rules.admission import Ledger
from celery_taskq_beat.rules.catch_up import Owed
from celery_taskq_beat.rules.failures import Patience, Setback
from celery_taskq_beat.rules.plan import due_at_of
from celery_taskq_beat.rules.position import bookmark, bookmark_after_claim

SUPPRESSIONS: dict[SkipReason, EventName] = {
    "missed": "cron missed slots skipped",
    "overlap": "cron-overlap-suppressed",
    "singleton": "singleton-collision",
    "max_pending": "max-pending-exceeded",
}


class Plan(NamedTuple):
    row: ScheduleRow
    owed: Owed | None  # `None` if the timing cannot be read
    payload: bytes | None = None
    call: Call | None = None
    error: str | None = None  # why there is no call


def fire_of(
    row: ScheduleRow,
    slot: datetime,
    source: Source,
    fire_id: str,
    call: Call | None,
    payload: bytes | None,
) -> NewFire:
    task_id = call.options.get("task_id") if call else None
    due_at = due_at_of(row, slot) if row.jitter and source == "schedule" else slot
    return NewFire(
        fire_id, task_id or fire_id, row.actor, source, slot, due_at, payload,
        row.backfill_of or row.id, row.name, None, row.identity_key, None, None, row.tags,
    )  # fmt: skip


class Outcome:
    """Decides a batch's plans one by one, and gathers what the claim must write and report."""

    def __init__(
        self, ledger: Ledger, now: datetime, fire_ids: Iterator[str], patience: Patience
    ) -> None:
        self.progress: list[Progress] = []
        self.fires: list[tuple[NewFire, Call]] = []
        self.failed: list[tuple[NewFire, str]] = []
        self.skips: list[Skip] = []
        self.events: list[Event] = []
        self._ledger = ledger
        self._now = now
        self._fire_ids = fire_ids
        self._patience = patience

    def decide(self, plan: Plan) -> None:
        row, owed, payload, call, _ = plan
        if owed is None:
            setback = failures.unreadable_timing(row, self._now, self._patience)
            self._fail(plan, row.next_slot, None, row.attempts, setback)
            return
        if owed.skipped:
            reason: SkipReason = "overlap" if row.held else "missed"
            self._skip(row, row.next_slot or self._now, reason, owed.skipped, owed.partial)
        ledger = self._ledger
        source = row.source
        following, fired, held = owed.following, 0, False
        for position, slot in enumerate(owed.slots):
            overlap = ledger.overlap(row.backfill_of or row.id, row.overlap, source)
            collision = ledger.collision(row.actor)
            if overlap == "hold" or (collision and row.backfill_of):
                following, held = slot, overlap == "hold"
                break
            if overlap or collision:
                self._skip(row, slot, "overlap" if overlap or not collision else collision)
            elif call is None:
                after = (*owed.slots, owed.following)[position + 1]
                attempts = row.attempts if slot == row.next_slot else 0
                setback = failures.setback(row, attempts, after, self._now, self._patience)
                self._fail(plan, slot, after, attempts, setback)
                return
            else:
                fire = fire_of(row, slot, source, next(self._fire_ids), call, payload)
                self.fires.append((ledger.admit(fire, self._now, row.overlap), call))
                fired += 1
                if row.max_runs and not row.backfill_of and row.run_count + fired >= row.max_runs:
                    following = None
                    break
        self._move_on(row, following, fired, held)

    def _move_on(self, row: ScheduleRow, slot: datetime | None, fired: int, held: bool) -> None:
        now = self._now
        due_at = slot and due_at_of(row, slot)
        is_same_slot = slot == row.next_slot
        if due_at and due_at <= now:
            if is_same_slot and held == row.held and not fired:
                return
            held = held or (fired > 0 and row.overlap in ("buffer_one", "buffer_all"))
            if row.payload_factory or row.backfill_of:
                due_at = now  # To the back of the line, behind those that were deferred.
        attempts = row.attempts if is_same_slot else 0
        last_fired_at = now if fired else row.last_fired_at
        strikes, error = (0, None) if fired else (row.consecutive_failures, row.last_fire_error)
        self.progress.append(
            Progress(
                row.id, 1, slot, due_at, held, attempts, None, fired, last_fired_at, strikes, error,
                *bookmark_after_claim(row, slot),
            )
        )  # fmt: skip

    def _fail(
        self,
        plan: Plan,
        slot: datetime | None,
        after: datetime | None,
        attempts: int,
        setback: Setback,
    ) -> None:
        row, error = plan.row, plan.error or "unknown"
        strikes, disables, retry_at, resume_at = setback
        details = {"error": error, "consecutive_failures": strikes}
        self.events.append(
            about_schedule("cron fire failed", row, slot, retry_at=retry_at, **details)
        )
        progress = Progress(
            row.id, 1, slot, retry_at, row.held, attempts + 1, None, 0, row.last_fired_at, strikes,
            error, *bookmark(row, slot if retry_at else after, is_disabled=disables),
        )  # fmt: skip
        if not retry_at:
            source = row.source
            fire_id = next(self._fire_ids)
            failed = fire_of(row._replace(jitter=0), slot or self._now, source, fire_id, None, None)
            self.failed.append((failed, error))
            owed = None if disables else after
            due_at = owed and max(due_at_of(row, owed), resume_at)
            held = row.held and owed is not None and owed <= self._now
            progress = progress._replace(next_slot=owed, due_at=due_at, held=held, attempts=0)
        if disables:
            progress = progress._replace(disabled_by="auto")
            self.events.append(about_schedule("cron schedule auto-disabled", row, slot, **details))
        self.progress.append(progress)

    def _skip(
        self,
        row: ScheduleRow,
        slot: datetime,
        reason: SkipReason,
        slots: int = 1,
        partial: bool = False,
    ) -> None:
        details: dict[str, object] = {"skipped_slots": slots, "skipped_slots_partial": partial}
        if reason == "singleton":
            details["detection_path"] = self._ledger.detection_path(row.actor)
        self.events.append(about_schedule(SUPPRESSIONS[reason], row, slot, **details))
        self.skips.append(
            Skip(row.actor, row.name, row.schedule_id, None, slot, reason, slots, partial)
        )
