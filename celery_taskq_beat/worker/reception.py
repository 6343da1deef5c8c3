"""Receives the messages of fires in the worker's main process.

With `startup` and `delivery`, this is all that leans on the internals of Celery's worker.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from celery.exceptions import InvalidTaskError, NotRegistered
from celery.utils.imports import symbol_by_name
from kombu.exceptions import ContentDisallowed, DecodeError

from celery_taskq_beat.rules import runs as rules
from celery_taskq_beat.rules.attempts import (
    POSTPONED,
    Attempt,
    Outcome,
    attempt_of,
    binding,
    bound_task,
)
from celery_taskq_beat.worker.delivery import Delivery, has_processes
from celery_taskq_beat.worker.execution import (
    guard_of,
    refuse,
)
from celery_taskq_beat.worker.guard import Guard
from celery_taskq_beat.worker.keeper import Keeper
from celery_taskq_beat.worker.outcomes import describe
from celery_taskq_beat.worker.startup import POLLER, polled_headers

logger = logging.getLogger(__name__)


class Reception:
    def __init__(self, consumer: Any) -> None:
        self.consumer = consumer
        runtime = guard_of(consumer.hostname, consumer.app).runtime
        self.keeper = Keeper(Guard(runtime, consumer.hostname))
        self.keeper.start(forks=has_processes(consumer.pool))

    def strategy_for(self, name: str) -> Callable[..., Any]:
        """The task's own strategy once more, with a `Delivery` attached to each request."""
        consumer, keeper = self.consumer, self.keeper
        task = consumer.app.tasks[name]
        usual = task.Request

        class GuardedRequest(symbol_by_name(usual)):  # type: ignore[misc]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs)
                if attempt := _attempt_in(self):
                    Delivery(consumer, keeper, self, attempt)

        task.Request = GuardedRequest
        try:
            return partial(self._handle, task.start_strategy(consumer.app, consumer))
        finally:
            task.Request = usual

    def may_fail(self, message: Any, error: Exception) -> bool:
        """Records a message that cannot become a request, or drops it if it is a duplicate."""
        headers = message.headers
        attempt = attempt_of(headers, headers.get("id"), headers.get("retries"))
        if attempt is None:
            return True
        error = NotRegistered(headers.get("task")) if isinstance(error, KeyError) else error
        runtime = self.keeper.guard.runtime
        outcome = Outcome("failed", describe(error, runtime.settings))
        guard = Guard(runtime, self.consumer.hostname)
        report = refuse(guard, attempt, outcome, self.keeper.store_is_silent)
        guard.close()
        if report.verdict.action == "drop":
            message.ack_log_error(logger, self.consumer.connection_errors)
            return False
        if report.verdict != rules.RUN:
            self.keeper.take_over(attempt, report._replace(unrecorded=outcome))
        return True

    def _handle(
        self, strategy: Callable[..., Any], message: Any, *args: Any, **kwargs: Any
    ) -> None:
        try:
            strategy(message, *args, **kwargs)
        except (InvalidTaskError, ContentDisallowed, DecodeError) as error:
            if self.may_fail(message, error):
                raise


def _attempt_in(request: Any) -> Attempt | None:
    """The request's attempt. Binds its headers to it, so that they mean nothing to a child."""
    headers = request.request_dict
    read = partial(
        attempt_of,
        retries=headers.get("retries"),
        is_redelivered=bool(request.delivery_info.get("redelivered")),
    )
    if request.type == POLLER and (polled := polled_headers(request.message)):
        # Each copy of a chord brings a poller with an id of its own.
        attempt = read(polled | {POSTPONED: headers.get(POSTPONED)}, bound_task(polled) or "")
        if attempt and attempt.member:
            attempt = attempt._replace(
                member=attempt.member._replace(id=str(request.args[0])[:36], is_poller=True)
            )
    elif (attempt := read(headers, request.id)) and not bound_task(headers):
        headers.update(binding(attempt.fire_id, request.id))
    headers.pop(POSTPONED, None)
    return attempt
