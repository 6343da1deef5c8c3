"""Decides which deliveries run, and records them. It knows nothing of Celery's worker."""

from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from celery_taskq_beat.errors import StoreError, StoreNotReady, StoreUnavailable
from celery_taskq_beat.fires import admission
from celery_taskq_beat.model.values import MAX_NAME_LENGTH
from celery_taskq_beat.rules import starting as rules
from celery_taskq_beat.rules.attempts import Attempt, Outcome, Submission, route_in
from celery_taskq_beat.rules.starting import READMIT, RUN, UNRECORDED, Case, Verdict
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import actors, blocking, runs
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.engine.nonblocking import NonblockingStatement
from celery_taskq_beat.worker.consumer_reports import ConsumerReports

TIMEOUT_SECONDS = 2


class Guard:
    """Every method is safe to call again after a failure."""

    def __init__(self, runtime: Runtime, worker: str, timeout: float = TIMEOUT_SECONDS) -> None:
        self.runtime = runtime
        self.database = runtime.database.with_timeout(timeout)
        self.name = worker[:MAX_NAME_LENGTH]
        self._pending_timeout = runtime.settings.pending_timeout
        self._inode: int | None = None
        self.prepared: NonblockingStatement | None = None  # for `settle` to use while it is busy

    def settle(self, submissions: Sequence[Submission]) -> Iterator[tuple[Submission, Verdict]]:
        """Claims and records a batch, and gives each verdict as it is known. Raises `StoreError`.

        An outcome's verdict is to run if the outcome was its attempt's to give, claimed or not.
        With no submissions, it finds out whether the store would take any.
        """
        if not self._has_store():
            yield from ((submission, UNRECORDED) for submission in submissions)
            return
        done = self._apply(submissions)
        yield from (
            (submission, RUN) for submission in submissions if submission.attempt.token in done
        )
        for submission in submissions:
            if submission.attempt.token not in done:
                yield submission, self._decide(*submission)

    def nonblocking_batch(self) -> NonblockingStatement | None:
        """The statement with which `settle` begins, prepared. Only PostgreSQL has it."""
        if not (self.runtime.settings.guard and self.database.dialect.has_arrays):
            return None
        unconnected: Any = self.database.engine  # Building a statement takes only its dialect.
        statement = runs.batch_statement(self.database.borrow(unconnected), self._pending_timeout)
        return NonblockingStatement(self.database, statement, TIMEOUT_SECONDS)

    def start(self, attempt: Attempt) -> Verdict:
        """Claims one attempt, and says run, drop, wait or revoke, whatever the store does."""
        try:
            return next(self.settle([Submission(attempt)]))[1]
        except StoreError:
            return rules.UNANSWERED

    def finish(self, attempt: Attempt, outcome: Outcome) -> Verdict:
        """Records one outcome. Raises `StoreError`."""
        return next(self.settle([Submission(attempt, outcome)]))[1]

    def renew(self, attempts: Sequence[Attempt]) -> None:
        """Extends leases. Raises `StoreError`."""
        if self._has_store():
            with self.database.connect() as link:
                runs.renew(link, attempts)

    def report(self, reports: ConsumerReports) -> None:
        """Raises `StoreError`."""
        reports.report(lambda: self.database if self._has_store() else None)

    def now(self) -> datetime:
        """This host's time, by which Celery counts an eta."""
        return self.runtime.clock.now() if self.runtime.clock else datetime.now(UTC)

    def close(self) -> None:
        self.database.close()

    def close_if_idle(self) -> None:
        if self.prepared and self.prepared.is_idle:
            self.prepared.close()

    def _apply(self, submissions: Sequence[Submission]) -> Collection[str]:
        prepared = self.prepared
        if prepared and submissions and all(map(runs.fits_prepared, submissions)):
            try:
                if not prepared.is_connected and prepared.is_worth_connecting():
                    prepared.connect()
                if prepared.is_connected:
                    return prepared.run(runs.batch_values(submissions, self.name))
            except Exception as error:  # The usual way reports the fault, if it lasts.
                prepared.close()
                if isinstance(error, TimeoutError):
                    raise StoreUnavailable(str(error)) from None
        with self.database.connect() as link:
            return runs.apply(link, submissions, self.name, self._pending_timeout)

    def _has_store(self) -> bool:
        """Connecting would create a missing file, and old connections outlive a replaced one."""
        if not self.runtime.settings.guard:
            return False
        if file := self.database.file:
            try:
                inode = file.stat().st_ino
            except OSError:
                if self.runtime.is_shared:
                    raise StoreNotReady(f"There is no store at {file}.") from None
                return False
            if self._inode not in (None, inode):
                self.database.close()
            self._inode = inode
        return True

    def _decide(self, attempt: Attempt, outcome: Outcome | None) -> Verdict:
        with self.database.transaction() as link:
            if not (case := runs.examine(link, attempt)):
                return UNRECORDED
            if not (is_broadcast := rules.is_broadcast(attempt, case.own)):
                if outcome:
                    return self._record(link, attempt, case, outcome)
                if (verdict := self._judge(attempt, case)) != READMIT:
                    return self._enact(link, attempt, case, verdict)
        if not is_broadcast:
            return self._readmit(attempt, case)
        aside = attempt.aside(route_in(attempt.token))
        verdict = self._decide(aside, outcome)
        return verdict._replace(aside=verdict.aside or aside)

    def _judge(self, attempt: Attempt, case: Case) -> Verdict:
        return rules.judge(attempt, case, rules.safely_within(self._pending_timeout))

    def _readmit(self, attempt: Attempt, seen: Case) -> Verdict:
        """Admission's locks come before the fire's, hence a new transaction."""
        is_singleton = admission.policy_of(self.runtime.app, seen.actor).singleton
        with self.database.transaction() as link:
            is_exclusive = blocking.lock_schedule(link, seen.schedule_id) != "allow"
            if is_singleton or is_exclusive:  # A deleted schedule has no row to lock.
                actors.lock(link, [seen.actor])
            if not (case := runs.examine(link, attempt)):
                return UNRECORDED
            if rules.is_broadcast(attempt, case.own):
                return rules.ALIVE  # It goes aside when it is offered again.
            if (verdict := self._judge(attempt, case)) == READMIT:
                has_rival = blocking.has_started(
                    link,
                    attempt.fire_id,
                    case.schedule_id if is_exclusive else None,
                    case.actor if is_singleton else None,
                    self._pending_timeout,
                )
                key_is_taken = blocking.is_key_taken(link, attempt.fire_id, case.idempotency_key)
                verdict = rules.readmit(case, has_rival=has_rival, key_is_taken=key_is_taken)
                case = case._replace(now=link.now())  # A rival may have ended since it was read.
            return self._enact(link, attempt, case, verdict)

    def _enact(self, link: Link, attempt: Attempt, case: Case, verdict: Verdict) -> Verdict:
        if verdict == RUN:
            runs.begin(link, attempt, case, self.name, self._pending_timeout, case.now)
        elif verdict == rules.BEHIND:
            runs.hold_back(link, attempt, case)
        elif verdict.action == "revoke":
            runs.revoke(link, attempt, case, verdict.reason)
        return verdict

    def _record(self, link: Link, attempt: Attempt, case: Case, outcome: Outcome) -> Verdict:
        timeout = self._pending_timeout
        verdict = self._judge(attempt, case)
        if verdict.action in ("drop", "wait"):
            return verdict
        if not (case.own and case.own.attempt == attempt.token):
            if outcome.ending == "unused":
                runs.bar_from_batches(link, attempt, case)
                return rules.FINISHED
            runs.begin(link, attempt, case, self.name, timeout, outcome.started_at)
            case = runs.examine(link, attempt) or case
        runs.end(link, attempt, case, outcome, timeout)
        return RUN
