"""Decides which deliveries run, and records them. It knows nothing of Celery's worker."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial

from celery_taskq_beat import admission
from celery_taskq_beat.errors import StoreUnavailable
from celery_taskq_beat.model import Overlap
from celery_taskq_beat.rules import runs as rules
from celery_taskq_beat.rules.attempts import Attempt, Outcome
from celery_taskq_beat.rules.runs import READMIT, RUN, UNRECORDED, Case, Verdict
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import actors, run_claims, run_rivals, runs
from celery_taskq_beat.store.database import Database
from celery_taskq_beat.store.link import Link
from celery_taskq_beat.values import MAX_NAME_LENGTH
from celery_taskq_beat.worker.access import TIMEOUT_SECONDS, Access, Result, StoreBusy


class Guard:
    """One process's guard. Every method is safe to call again after a failure."""

    def __init__(self, runtime: Runtime, worker: str, timeout: float = TIMEOUT_SECONDS) -> None:
        self.runtime = runtime
        self.access = Access(runtime, timeout)
        self._worker = worker[:MAX_NAME_LENGTH]
        self._pending_timeout = runtime.settings.pending_timeout

    def start(self, attempt: Attempt) -> Verdict:
        """Claims the attempt, and says run, drop, wait or revoke, whatever the store does."""
        return self._decide(self._start, attempt)

    def screen(self, attempt: Attempt) -> Verdict:
        """Says drop or wait, for a repeat whose twin may have run unrecorded."""
        return self._decide(self._screen, attempt)

    def without_store(self, attempt: Attempt, error: StoreUnavailable | None = None) -> Verdict:
        if isinstance(error, StoreBusy):
            return rules.BUSY
        return rules.without_store(attempt, is_shared=self.runtime.is_shared)

    def finish(self, attempt: Attempt, outcome: Outcome) -> Verdict:
        """Records the end of an attempt, claimed or not. Raises `StoreUnavailable`.

        The verdict is `RUN` if the outcome was this attempt's to give, and `UNRECORDED` if the
        store has no such fire.
        """
        return self.access.call(partial(self._finish, attempt, outcome))

    def renew(self, attempts: Sequence[Attempt]) -> None:
        """Extends leases, and claims what started during an outage. Raises `StoreUnavailable`."""
        self.access.call(partial(self._renew, attempts))

    def note_catching_up(self) -> None:
        """Makes repeats wait on every worker. Raises `StoreUnavailable`."""
        self.access.call(partial(_on_link, runs.note_catching_up))

    def last_catching_up(self) -> datetime | None:
        """It tries once, so that a cut connection tells of a restart. Raises `StoreUnavailable`."""
        return self.access.call_once(partial(_on_link, runs.last_catching_up))

    def now(self) -> datetime:
        """This host's time, by which Celery counts an eta."""
        return self.runtime.clock.now() if self.runtime.clock else datetime.now(UTC)

    def close(self) -> None:
        self.access.database.close()

    def _decide(self, ask: Callable[[Attempt, Database], Verdict], attempt: Attempt) -> Verdict:
        try:
            return self.access.call(partial(ask, attempt))
        except StoreUnavailable as error:
            return self.without_store(attempt, error)

    def _start(self, attempt: Attempt, database: Database) -> Verdict:
        if not attempt.member:
            with database.connect() as link:
                if run_claims.take(link, attempt, self._worker, self._pending_timeout):
                    return RUN
        with database.transaction() as link:
            if not (case := run_claims.examine(link, attempt)):
                return UNRECORDED
            verdict = rules.judge(attempt, case, rules.safely_within(self._pending_timeout))
            if verdict != READMIT:
                return self._enact(link, attempt, case, verdict)
        # Admission's locks come before the fire's, hence a new transaction.
        is_singleton = admission.policy_of(self.runtime.app, case.actor).singleton
        with database.transaction() as link:
            overlap = run_rivals.lock_schedule(link, case.schedule_id)
            if is_singleton or overlap != "allow":  # A deleted schedule has no row to lock.
                actors.lock(link, [case.actor])
            if not (case := run_claims.examine(link, attempt)):
                return UNRECORDED
            verdict = rules.judge(attempt, case, rules.safely_within(self._pending_timeout))
            if verdict == READMIT:
                verdict = self._readmit(link, attempt.fire_id, case, overlap, is_singleton)
            return self._enact(link, attempt, case, verdict)

    def _screen(self, attempt: Attempt, database: Database) -> Verdict:
        with database.transaction() as link:
            case = run_claims.examine(link, attempt)
        verdict = case and rules.judge(attempt, case, self._pending_timeout)
        return verdict if verdict and verdict.action == "drop" else rules.SETTLING

    def _readmit(
        self, link: Link, fire_id: str, case: Case, overlap: Overlap, is_singleton: bool
    ) -> Verdict:
        timeout = self._pending_timeout
        return rules.readmit(
            case,
            overlap,
            overlaps=overlap != "allow"
            and run_rivals.in_schedule(link, fire_id, case.schedule_id, timeout),
            collides=is_singleton and run_rivals.in_actor(link, fire_id, case.actor, timeout),
            key_is_taken=run_rivals.for_key(link, fire_id, case.idempotency_key),
        )

    def _enact(self, link: Link, attempt: Attempt, case: Case, verdict: Verdict) -> Verdict:
        if verdict == RUN:
            run_claims.begin(link, attempt, case, self._worker, self._pending_timeout, case.now)
        elif verdict == rules.BEHIND:
            run_claims.hold_back(link, attempt, case)
        elif verdict.action == "revoke":
            run_claims.revoke(link, attempt, case, verdict.reason)
        return verdict

    def _finish(self, attempt: Attempt, outcome: Outcome, database: Database) -> Verdict:
        timeout = self._pending_timeout
        if not attempt.member:
            with database.connect() as link:
                if run_claims.end(link, attempt, outcome, timeout):
                    return RUN
        with database.transaction() as link:
            if not (case := run_claims.examine(link, attempt)):
                return UNRECORDED
            verdict = rules.judge(attempt, case, timeout)
            if verdict.action in ("drop", "wait"):
                return verdict
            if not (case.own and case.own.attempt == attempt.token):
                run_claims.begin(link, attempt, case, self._worker, timeout, outcome.started_at)
                case = run_claims.examine(link, attempt) or case
            run_claims.end(link, attempt, outcome, timeout)
            run_claims.advance_canvas(link, attempt, case, outcome, timeout)
            return RUN

    def _renew(self, attempts: Sequence[Attempt], database: Database) -> None:
        with database.connect() as link:
            unclaimed = runs.renew(link, attempts)
        for attempt in unclaimed:
            if self.without_store(attempt) != UNRECORDED:
                continue  # It cannot be running. The pool's word on it is only late.
            with database.transaction() as link:
                case = run_claims.examine(link, attempt)
                if case and rules.judge(attempt, case, self._pending_timeout) == RUN:
                    self._enact(link, attempt, case, RUN)


def _on_link(query: Callable[[Link], Result], database: Database) -> Result:
    with database.connect() as link:
        return query(link)
