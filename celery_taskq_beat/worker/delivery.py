"""One request's way through the pool, up to Celery's last word on it."""

import logging
import weakref
from datetime import UTC, datetime, timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any

from billiard.pool import ApplyResult
from celery.exceptions import TimeLimitExceeded, WorkerLostError
from celery.worker import state
from celery.worker.request import Request
from kombu.serialization import registry

from celery_taskq_beat.rules import runs as rules
from celery_taskq_beat.rules.attempts import (
    POSTPONED,
    Attempt,
    Ending,
    Outcome,
)
from celery_taskq_beat.values import printable
from celery_taskq_beat.worker.execution import (
    Job,
    Refusal,
    Report,
    exception_in,
    execute,
)
from celery_taskq_beat.worker.keeper import Keeper
from celery_taskq_beat.worker.outcomes import describe

logger = logging.getLogger(__name__)

WAIT_SECONDS = 2


class Delivery:
    """Stands between one request and the pool, so that only the winner's fate is announced."""

    def __init__(self, consumer: Any, keeper: Keeper, request: Any, attempt: Attempt) -> None:
        self._consumer = consumer
        self._keeper = keeper
        self._request = request
        self._attempt = attempt
        self._refusal: Refusal | None = None
        self._events: dict[str, Any] = {}
        self._is_settled = False
        self._celery_revoked = request.revoked
        self._celery_announce_revoked = request._announce_revoked
        self._celery_send_event = request.send_event
        request.revoked = self._note_refusal
        request.maybe_expire = self._has_expired
        request._announce_revoked = self._announce_revoked
        request.terminate = self._terminate
        request.send_event = self._send_event
        request.execute_using_pool = self._execute_using_pool
        self._monotonic = keeper.guard.runtime.monotonic
        self._is_repeat = attempt.doubt == "repeat" and keeper.guard.runtime.is_shared
        if self._is_repeat:
            self._hold_back()

    def _hold_back(self) -> None:
        """As an eta, it keeps its place in the broker and takes none in the pool."""
        request, now = self._request, datetime.now(UTC)
        eta_in = (request.eta - now).total_seconds() if request.eta else 0
        hold = self._keeper.lookout.expect(self._attempt.token, self._monotonic(), eta_in)
        if hold > max(eta_in, 0):
            request._eta = now + timedelta(seconds=hold)

    def _has_expired(self) -> bool:
        """Celery's own would revoke the task id, which the winner's retries share."""
        return bool(self._request.expires and datetime.now(UTC) > self._request.expires)

    def _note_refusal(self) -> bool:
        """An expired or revoked request goes to the pool too, where the store is asked."""
        if not self._refusal and self._has_expired():
            self._refusal = "expired"
        elif not self._refusal:
            self._celery_revoked()
        return False

    def _announce_revoked(self, reason: str, terminated: bool, *details: Any) -> None:
        if not terminated:
            self._refusal = "revoked"
            return
        self._settle(Outcome("revoked", "It was terminated."))
        self._celery_announce_revoked(reason, terminated, *details)

    def _send_event(self, kind: str, **fields: Any) -> None:
        """Celery's events tell what it has made of a timeout or of a dead process."""
        self._events[kind] = fields
        if kind == "task-cancelled":
            ending: Ending = "requeued" if self._request.task.acks_late else "lost"
            self._settle(Outcome(ending, "Its worker cancelled it."))
        self._celery_send_event(kind, **fields)

    def _execute_using_pool(self, pool: Any, **kwargs: Any) -> Any:
        stand_in = SimpleNamespace(apply_async=partial(self._submit, pool))
        return Request.execute_using_pool(self._request, stand_in, **kwargs)

    def _submit(self, pool: Any, trace: Any, args: tuple[Any, ...], **options: Any) -> Any:
        limits = (
            options["soft_timeout"] or pool.options.get("soft_timeout"),
            options["timeout"] or pool.options.get("timeout"),
        )
        limit = min(filter(None, limits), default=None)
        options |= {
            "accept_callback": self._on_accepted,
            "callback": self._on_report,
            "error_callback": self._on_error,
            "timeout_callback": self._on_timeout,
        }
        if not has_processes(pool):
            return pool.apply_async(self._execute_here, args=(limit, trace, *args), **options)
        result = pool.apply_async(execute, args=(self._job(limit), trace, *args), **options)
        if result is not None:
            result.discard = partial(self._on_discard, weakref.proxy(result))
        return result

    def _job(self, time_limit: float | None) -> Job:
        """Made when its turn has come, so that what it says of the store is fresh."""
        keeper, attempt = self._keeper, self._attempt
        must_wait = self._is_repeat and not keeper.lookout.release(attempt.token, self._monotonic())
        worker = self._consumer.hostname
        return Job(worker, attempt, self._refusal, keeper.store_is_silent, must_wait, time_limit)

    def _on_discard(self, result: Any) -> None:
        """Without its broker, Celery forgets jobs not yet accepted. One that was written runs."""
        if result._write_to and result._write_to._is_alive():
            self._keeper.hold(self._attempt)
        else:
            self._keeper.let_go(self._attempt)
            ApplyResult.discard(result)

    def _execute_here(self, time_limit: float | None, *args: Any) -> Report:
        try:
            return execute(self._job(time_limit), *args)
        except Exception as error:  # These pools call nobody back.
            self._settle_after(error)
            raise

    def _on_accepted(self, pid: int, accepted_at: float) -> None:
        if not self._is_settled:
            self._keeper.hold(self._attempt)
        self._request.on_accepted(pid, accepted_at)

    def _on_error(self, info: Any, **kwargs: Any) -> None:
        try:
            self._request.on_failure(info, **kwargs)
        finally:
            self._settle_after(exception_in(info))

    def _on_timeout(self, soft: bool, timeout: float) -> None:
        try:
            self._request.on_timeout(soft, timeout)
        finally:
            if not soft:
                self._settle_after(TimeLimitExceeded(timeout))

    def _on_report(self, report: Any, **kwargs: Any) -> None:
        if not isinstance(report, Report):  # The pool speaks for a thread or greenlet that died.
            self._settle(Outcome("lost", "Its thread or greenlet ended."))
            self._request.on_success(report, **kwargs)
            return
        self._is_settled = True
        self._keeper.take_over(self._attempt, report)
        action, reason = report.verdict
        if report.traced:
            self._request.on_success(report.traced, **kwargs)
        elif action == "run":
            self._celery_announce_revoked(self._refusal, False, None, self._refusal == "expired")
        elif action == "revoke":
            self._obey_revocation(reason)
        else:
            self._forget()
            task = printable(f"{self._request.name}[{self._request.id}]")
            if action == "wait":
                logger.debug("Task %s waits: %s.", task, reason)
                self._postpone(report.verdict)
            else:
                logger.info("Task %s is dropped: %s.", task, reason)
                self._request.acknowledge()

    def _obey_revocation(self, reason: str) -> None:
        request, member = self._request, self._attempt.member
        self._celery_announce_revoked(reason, False, None, False)
        if member and request._context.chain and request.store_errors:
            request.task.backend.mark_as_revoked(member.fire_task_id, reason)

    def _forget(self) -> None:
        """Celery lists one request for each task id, and this one has displaced its twin."""
        state.task_ready(self._request)
        for twin in self._twins_in(state.reserved_requests):
            state.requests[twin.id] = twin

    def _terminate(self, pool: Any, signal: Any = None) -> None:
        """While this request waits, an order meant for its running twin arrives here."""
        is_waiting = not self._request.time_start
        twins = self._twins_in(state.active_requests) if is_waiting else []
        for request in twins or [self._request]:
            type(request).terminate(request, pool, signal)

    def _twins_in(self, requests: Any) -> list[Any]:
        own = self._request
        # A snapshot of the weak set, which other threads change.
        listed = [reference() for reference in tuple(requests.data)]
        return [other for other in listed if other and other is not own and other.id == own.id]

    def _postpone(self, verdict: rules.Verdict) -> None:
        """Sends the message again with a countdown, as a retry would, and frees its place."""
        request, context = self._request, self._request._context
        doubt = rules.doubt_after(self._attempt, verdict)
        options = request.task.signature_from_request(context).options | {
            "headers": {**(context.headers or {}), POSTPONED: doubt or ""},
            "serializer": registry.type_to_name[request.message.content_type],
            "argsrepr": request.argsrepr,
            "kwargsrepr": request.kwargsrepr,
            "countdown": WAIT_SECONDS,
        }
        try:
            request.app.send_task(request.type, request.args, request.kwargs, **options)
        except Exception as error:
            logger.warning(
                "Task %s could not be put back: %s",
                printable(request.humaninfo()),
                type(error).__name__,
            )
            self._consumer.timer.call_after(WAIT_SECONDS, self._postpone, (verdict,))
        else:
            request.acknowledge()

    def _settle_after(self, error: object) -> None:
        message = describe(error, self._keeper.guard.runtime.settings)
        if "task-succeeded" in self._events:
            self._settle(Outcome("succeeded"))
        elif "task-retried" in self._events:
            delay = timedelta(seconds=self._request.task.default_retry_delay)
            self._settle(Outcome("retrying", message, datetime.now(UTC) + delay))
        elif self._events.get("task-rejected", {}).get("requeue"):
            self._settle(Outcome("requeued", message))
        else:
            is_lost = isinstance(error, WorkerLostError | SystemExit)
            self._settle(Outcome("lost" if is_lost else "failed", message))

    def _settle(self, outcome: Outcome) -> None:
        """Records an end that the task's own process could not see. The first word stands."""
        if not self._is_settled:
            self._is_settled = True
            self._keeper.report(self._attempt, outcome)


def has_processes(pool: Any) -> bool:
    return bool(pool.uses_semaphore)
