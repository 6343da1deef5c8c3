"""Decides whether a delivery runs, and what its end means for the fire."""

from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from celery_taskq_beat.model import RUN_LEASE, FireState
from celery_taskq_beat.rules.attempts import Attempt, Ending, route_in
from celery_taskq_beat.rules.life_cycle import ENDED, Transition

ENDINGS: dict[Ending, Transition] = {
    "succeeded": Transition.SUCCEED,
    "ignored": Transition.SUCCEED,
    "replaced": Transition.SUCCEED,
    "failed": Transition.FAIL,
    "revoked": Transition.REVOKE,
    "expired": Transition.EXPIRE,
    "lost": Transition.DIE,
    "retrying": Transition.RETRY,
    "requeued": Transition.RETRY,
    "unused": Transition.RETRY,
}


class Verdict(NamedTuple):
    # `wait`: offer it again shortly. `revoke`: do not run it, and let its result say so.
    # `readmit` never leaves the guard: it asks for a decision under admission's locks.
    action: Literal["run", "drop", "wait", "revoke", "readmit"]
    reason: str = ""
    aside: Attempt | None = None  # what it runs as, if not as the attempt that asked


RUN = Verdict("run")
READMIT = Verdict("readmit")
DUPLICATE = Verdict("drop", "another copy started first")
FINISHED = Verdict("drop", "this attempt has already ended")
CUT_OFF = Verdict("drop", "a worker that has died may have run it, and it is not acks_late")
ALIVE = Verdict("wait", "an earlier delivery may still be running")
BEHIND = Verdict("wait", "a fire that it must not overlap is unfinished")
UNANSWERED = Verdict("wait", "the store has not granted its claim")
UNRECORDED = Verdict("run", "there is no store that knows this fire")


class Run(NamedTuple):
    """What is recorded of a fire or of a member. The fields are columns."""

    state: FireState
    seen_at: datetime
    started_at: datetime | None
    winning_copy: int | None
    retries: int  # the latest turn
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
    schedule_id: int | None
    idempotency_key: str | None
    ends_reached: int | None
    resent_as: str | None


def safely_within(pending_timeout: timedelta) -> timedelta:
    """The age up to which a fire may start with no lock: admission is sure to still count it."""
    return pending_timeout - min(pending_timeout / 2, timedelta(minutes=1))


def is_broadcast(attempt: Attempt, run: Run | None) -> bool:
    """Whether the row was claimed for the same message in another queue, or has moved on."""
    if run is None or run.winning_copy != attempt.copy or run.state == "revoked":
        return False
    ours, theirs = route_in(attempt.token), route_in(run.attempt)
    return bool(ours[0] and theirs[0]) and ours != theirs and attempt.turn <= theirs[1]


def judge(attempt: Attempt, case: Case, pending_timeout: timedelta) -> Verdict:
    """The rule for starting."""
    fire, member = case.fire, attempt.member
    if member is None and case.ends_reached is not None:
        return FINISHED  # Its replacement has taken over.
    if case.own and (obstacle := _among_deliveries(attempt, case.own, case.now)):
        return obstacle
    if member and member.is_aside:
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
    if attempt.turn != run.retries:
        return FINISHED if attempt.turn < run.retries else None
    if run.state == "running" and run.seen_at >= now - RUN_LEASE:
        return ALIVE
    if attempt.is_wary and (run.state == "running" or (run.state == "lost" and run.late)):
        return ALIVE  # Its lease may have lapsed in an outage of the store.
    if run.state in ("running", "lost") and run.attempt and not attempt.may_restart:
        return CUT_OFF  # An early acknowledgement can die with its worker.
    return FINISHED if run.state in ENDED else None


def readmit(case: Case, *, has_rival: bool, key_is_taken: bool) -> Verdict:
    """For a fire that had stopped blocking others, given what has happened since."""
    if case.resent_as:
        return Verdict("revoke", f"It turned up after it had been resent as {case.resent_as}.")
    if key_is_taken:
        return Verdict("revoke", "It turned up late, and another fire has its idempotency key.")
    return BEHIND if has_rival else RUN


def canvas_lease(due_at: datetime, pending_timeout: timedelta) -> datetime:
    """The `seen_at` at which a canvas's lease lasts until its next task is overdue."""
    return due_at + pending_timeout - RUN_LEASE
