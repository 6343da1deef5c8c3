"""The main process's part in a fire's message, from its receipt to Celery's last word on it.

With `startup`, this is all that leans on the internals of Celery's worker.
"""

import logging
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any

from celery.exceptions import InvalidTaskError, NotRegistered, TimeLimitExceeded, WorkerLostError
from celery.utils.imports import symbol_by_name
from celery.worker import state
from celery.worker.request import Request
from kombu.exceptions import ContentDisallowed, DecodeError
from kombu.serialization import registry

from celery_taskq_beat.rules import runs as rules
from celery_taskq_beat.rules.attempts import (
    POSTPONED,
    Attempt,
    Outcome,
    attempt_of,
    binding,
    bound_task,
)
from celery_taskq_beat.values import printable
from celery_taskq_beat.worker.execution import (
    Job,
    Refusal,
    Report,
    exception_in,
    execute,
    guard_of,
    refuse,
)
from celery_taskq_beat.worker.guard import Guard
from celery_taskq_beat.worker.keeper import Keeper
from celery_taskq_beat.worker.outcomes import describe
from celery_taskq_beat.worker.startup import POLLER, polled_headers

logger = logging.getLogger(__name__)

WAIT_SECONDS = 2


class Reception:
    def __init__(self, consumer: Any) -> None:
        self.consumer = consumer
        runtime = guard_of(consumer.hostname, consumer.app).runtime
        self.settings = runtime.settings
        self.keeper = Keeper(Guard(runtime, consumer.hostname))
        self.keeper.start(forks=consumer.pool.uses_semaphore)

    def strategy_for(self, name: str) -> Callable[..., Any]:
        """The task's own strategy once more, with a `Delivery` attached to each request."""
        task, reception = self.consumer.app.tasks[name], self
        usual = task.Request

        class GuardedRequest(symbol_by_name(usual)):  # type: ignore[misc]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs)
                if attempt := _attempt_in(self):
                    Delivery(reception, self, attempt)

        task.Request = GuardedRequest
        try:
            return partial(self._handle, task.start_strategy(self.consumer.app, self.consumer))
        finally:
            task.Request = usual

    def may_fail(self, message: Any, error: Exception) -> bool:
        """Records a message that cannot become a request, or drops it if it is a duplicate."""
        headers = message.headers
        attempt = attempt_of(headers, headers.get("id"), headers.get("retries"))
        if attempt is None:
            return True
        error = NotRegistered(headers.get("task")) if isinstance(error, KeyError) else error
        outcome = Outcome("failed", describe(error, self.settings))
        guard = Guard(self.keeper.guard.runtime, self.consumer.hostname)
        report = refuse(guard, attempt, outcome, self.skips_store(attempt))
        guard.close()
        if report.verdict.action == "drop":
            message.ack_log_error(logger, self.consumer.connection_errors)
            return False
        if report.verdict != rules.RUN:
            self.take_over(attempt, report._replace(unrecorded=outcome))
        return True

    def skips_store(self, attempt: Attempt, *, is_redelivered: bool = False) -> bool:
        """While the store is silent, only what may well be a duplicate waits for it."""
        is_suspect = attempt.copy > 1 or attempt.postponed or is_redelivered
        return self.keeper.guard.access.is_silent and not is_suspect

    def take_over(self, attempt: Attempt, report: Report) -> None:
        self.keeper.release(attempt)
        if report.store_is_silent:
            self.keeper.guard.access.is_silent = True
        if report.unrecorded:
            self.keeper.report(attempt, report.unrecorded)

    def _handle(
        self, strategy: Callable[..., Any], message: Any, *args: Any, **kwargs: Any
    ) -> None:
        try:
            strategy(message, *args, **kwargs)
        except (InvalidTaskError, ContentDisallowed, DecodeError) as error:
            if self.may_fail(message, error):
                raise


class Delivery:
    """Stands between one request and the pool, so that only the winner's fate is announced."""

    def __init__(self, reception: Reception, request: Any, attempt: Attempt) -> None:
        self._reception = reception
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
        request.send_event = self._send_event
        request.execute_using_pool = self._execute_using_pool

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
            self._settle(
                Outcome(
                    "requeued" if self._request.task.acks_late else "lost",
                    "Its worker cancelled it.",
                )
            )
        self._celery_send_event(kind, **fields)

    def _execute_using_pool(self, pool: Any, **kwargs: Any) -> Any:
        stand_in = SimpleNamespace(apply_async=partial(self._submit, pool))
        return Request.execute_using_pool(self._request, stand_in, **kwargs)

    def _submit(self, pool: Any, trace: Any, args: tuple[Any, ...], **options: Any) -> Any:
        is_redelivered = self._request.delivery_info.get("redelivered")
        skips_store = self._reception.skips_store(self._attempt, is_redelivered=is_redelivered)
        job = Job(self._reception.consumer.hostname, self._attempt, self._refusal, skips_store)
        options |= {
            "accept_callback": self._on_accepted,
            "callback": self._on_report,
            "error_callback": self._on_error,
            "timeout_callback": self._on_timeout,
        }
        # Only prefork tells of an exception that escapes the tracer.
        target = execute if pool.uses_semaphore else self._execute_here
        return pool.apply_async(target, args=(job, trace, *args), **options)

    def _execute_here(self, job: Job, *args: Any) -> Report:
        # It may have waited in the pool since the store was last heard of.
        skips_store = self._reception.skips_store(
            job.attempt, is_redelivered=self._request.delivery_info.get("redelivered")
        )
        try:
            return execute(job._replace(skips_store=skips_store), *args)
        except Exception as error:
            self._settle_after(error)
            raise

    def _on_accepted(self, pid: int, accepted_at: float) -> None:
        if not self._is_settled:
            self._reception.keeper.hold(self._attempt)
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
        self._reception.take_over(self._attempt, report)
        action, reason = report.verdict
        if report.traced:
            self._request.on_success(report.traced, **kwargs)
        elif action == "run":
            self._celery_announce_revoked(self._refusal, False, None, self._refusal == "expired")
        elif action == "revoke":
            self._obey_revocation(reason)
        else:
            level = logging.INFO if action == "drop" else logging.DEBUG
            logger.log(
                level, "Task %s is not run now: %s.", printable(self._request.humaninfo()), reason
            )
            self._forget()
            if action == "wait":
                self._postpone(report.verdict)
            else:
                self._request.acknowledge()

    def _obey_revocation(self, reason: str) -> None:
        request, member = self._request, self._attempt.member
        self._celery_announce_revoked(reason, False, None, False)
        if member and request._context.chain and request.store_errors:
            request.task.backend.mark_as_revoked(member.fire_task_id, reason)

    def _forget(self) -> None:
        """Celery lists requests by task id, so the one that runs must be listed again."""
        state.task_ready(self._request)
        for other in (*state.reserved_requests.copy(), *state.active_requests.copy()):
            if other.id == self._request.id:
                state.requests[other.id] = other

    def _postpone(self, verdict: rules.Verdict) -> None:
        """Sends the message again with a countdown, as a retry would, and frees its place."""
        request, context = self._request, self._request._context
        mark = {rules.BUSY: self._attempt.postponed, rules.BLIND: "blind"}.get(verdict, "behind")
        options = request.task.signature_from_request(context).options | {
            "headers": {**(context.headers or {}), POSTPONED: mark},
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
            self._reception.consumer.timer.call_after(WAIT_SECONDS, self._postpone, (verdict,))
        else:
            request.acknowledge()

    def _settle_after(self, error: object) -> None:
        message = describe(error, self._reception.settings)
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
            self._reception.keeper.report(self._attempt, outcome)


def _attempt_in(request: Any) -> Attempt | None:
    """The request's attempt. Binds its headers to it, so that they mean nothing to a child."""
    headers = request.request_dict
    postponed, retries = headers.pop(POSTPONED, None), headers.get("retries")
    if request.type == POLLER and (polled := polled_headers(request.message)):
        # Each copy of a chord brings a poller with an id of its own.
        attempt = attempt_of(polled, bound_task(polled) or "", retries)
        if attempt and attempt.member:
            attempt = attempt._replace(
                member=attempt.member._replace(id=str(request.args[0])[:36], is_poller=True)
            )
    elif (attempt := attempt_of(headers, request.id, retries)) and not bound_task(headers):
        headers.update(binding(attempt.fire_id, request.id))
    return attempt and attempt._replace(postponed=postponed)
