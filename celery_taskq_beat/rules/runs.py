"""Decides whether a delivery runs, and what its end means for the fire."""

from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from celery_taskq_beat.model import RUN_LEASE, FireState, Overlap, Source
from celery_taskq_beat.rules.attempts import Attempt, Doubt, Ending, Outcome
from celery_taskq_beat.rules.life_cycle import ENDED

_STATES: dict[Ending, str] = {
    "succeeded": "succeeded",
    "ignored": "succeeded",
    "replaced": "succeeded",
    "failed": "failed",
    "revoked": "revoked",
    "expired": "expired",
    "lost": "lost",
    "retrying": "retrying",
    "requeued": "retrying",
}


class Verdict(NamedTuple):
    # `wait`: offer it again shortly. `revoke`: do not run it, and let its result say so.
    # `readmit` never leaves the guard: it asks for a decision under admission's locks.
    action: Literal["run", "drop", "wait", "revoke", "readmit"]
    reason: str = ""


RUN = Verdict("run")
READMIT = Verdict("readmit")
DUPLICATE = Verdict("drop", "another copy started first")
FINISHED = Verdict("drop", "this attempt has already ended")
ALIVE = Verdict("wait", "an earlier delivery is still running")
BEHIND = Verdict("wait", "a fire that it must not overlap is unfinished")
BUSY = Verdict("wait", "the store is busy")
BLIND = Verdict("wait", "it may be a duplicate, and the store is out of reach")
SETTLING = Verdict("wait", "other workers may not have told yet what they ran during an outage")
UNRECORDED = Verdict("run", "the store is out of reach or has no such fire")


class Run(NamedTuple):
    """What is recorded of a fire or of a member. The fields are columns."""

    state: FireState
    seen_at: datetime
    started_at: datetime | None
    winning_copy: int | None
    retries: int
    attempt: str | None
    error: str | None
    late: bool

    @property
    def is_cancelled(self) -> bool:
        """Revoked in the store, as opposed to by a worker that had its message."""
        return self.state == "revoked" and self.attempt is None


class Case(NamedTuple):
    """All that a decision about one attempt rests on."""

    now: datetime
    fire: Run
    own: Run | None  # the fire again, or the member's row if there is one yet
    actor: str
    source: Source
    schedule_id: int | None
    idempotency_key: str | None
    ends_reached: int | None
    resent_as: str | None


def safely_within(pending_timeout: timedelta) -> timedelta:
    """The age up to which a fire may start with no lock: admission is sure to still count it."""
    return pending_timeout - min(pending_timeout / 2, timedelta(minutes=1))


def without_store(attempt: Attempt, *, is_shared: bool) -> Verdict:
    """A first delivery runs. A likely duplicate waits, unless the store may never be in reach."""
    return BLIND if attempt.doubt and is_shared else UNRECORDED


def doubt_after(attempt: Attempt, verdict: Verdict) -> Doubt | None:
    """What a delivery that must wait takes along."""
    if attempt.doubt == "repeat" or verdict == ALIVE:
        return "repeat"
    return attempt.doubt if verdict == BUSY else "behind"


def judge(attempt: Attempt, case: Case, pending_timeout: timedelta) -> Verdict:
    fire, member = case.fire, attempt.member
    if member is None and case.ends_reached is not None:
        return FINISHED  # Its replacement has taken over.
    if case.own and (obstacle := _among_deliveries(attempt, case.own, case.now)):
        return obstacle
    if member and member.is_poller:
        return RUN
    if fire.is_cancelled:
        return Verdict("revoke", fire.error or "revoked")
    if (fire.state in ("unsent", "running") and not fire.late) or (member and fire.state in ENDED):
        return RUN
    is_pending = fire.state in ("sent", "retrying") and fire.seen_at > case.now - pending_timeout
    return RUN if is_pending and not fire.late else READMIT


def _among_deliveries(attempt: Attempt, run: Run, now: datetime) -> Verdict | None:
    if run.attempt == attempt.token:  # The claim landed, but its answer did not.
        return None if run.state in ("running", "lost") else FINISHED
    if run.winning_copy not in (None, attempt.copy):
        return DUPLICATE
    if run.state in ("revoked", "expired"):
        return None if run.is_cancelled else FINISHED
    if attempt.retries != run.retries:
        return FINISHED if attempt.retries < run.retries else None
    if run.state == "running":
        return None if run.seen_at < now - RUN_LEASE else ALIVE
    return FINISHED if run.state in ENDED else None


def readmit(
    case: Case, overlap: Overlap, *, overlaps: bool, collides: bool, key_is_taken: bool
) -> Verdict:
    """For a fire that had stopped blocking others, given what has been admitted since."""
    is_slot = case.source == "schedule"
    if case.resent_as:
        return Verdict("revoke", f"It turned up after it had been resent as {case.resent_as}.")
    if key_is_taken:
        return Verdict("revoke", "It turned up late, and another fire has its idempotency key.")
    if overlaps:
        is_superseded = overlap == "cancel_other" and case.fire.started_at is None
        if is_slot and (overlap == "skip" or is_superseded):
            return Verdict("revoke", f"It turned up late, and overlap={overlap!r} suppressed it.")
        return BEHIND
    if collides and is_slot and overlap in ("allow", "skip"):
        return Verdict("revoke", "It turned up late, and singleton=True suppressed it.")
    return BEHIND if collides else RUN


def state_after(outcome: Outcome) -> FireState:
    return FireState(_STATES[outcome.ending])


def canvas_lease(due_at: datetime, pending_timeout: timedelta) -> datetime:
    """The `seen_at` at which a canvas's lease lasts until its next task is overdue."""
    return due_at + pending_timeout - RUN_LEASE
