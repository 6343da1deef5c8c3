"""What the pool runs in place of Celery's tracer: claim, trace, record."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from billiard.einfo import ExceptionWithTraceback
from celery import Celery, current_app

from celery_taskq_beat.errors import StoreUnavailable
from celery_taskq_beat.rules.attempts import Attempt, Outcome
from celery_taskq_beat.rules.runs import UNRECORDED, Verdict
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.telemetry.continuation import continued
from celery_taskq_beat.worker import lineage
from celery_taskq_beat.worker.access import LONGEST_CALL_SECONDS
from celery_taskq_beat.worker.guard import Guard
from celery_taskq_beat.worker.outcomes import outcome_of

Refusal = Literal["expired", "revoked"]

_guards: dict[tuple[int, str], Guard] = {}


class Job(NamedTuple):
    worker: str
    attempt: Attempt
    refusal: Refusal | None  # why Celery would not run it
    skips_store: bool
    is_unsettled: bool  # it may be a repeat, and the store may not know of its twin yet
    time_limit: float | None  # the soft or the hard one, whichever comes first


class Report(NamedTuple):
    verdict: Verdict
    traced: Any = None  # what Celery's tracer returned, if the task ran
    unrecorded: Outcome | None = None
    store_is_silent: bool = False


def guard_of(worker: str, app: Celery | None = None) -> Guard:
    """This process's guard for that worker. Only the main process has the `app` at hand."""
    key = (os.getpid(), worker)
    if app or key not in _guards:
        _guards[key] = Guard(Runtime.of(app or current_app._get_current_object()), worker)
    return _guards[key]


def execute(
    job: Job, trace: Callable[..., Any], name: str, task_id: str, headers: Any, *body: Any
) -> Report:
    guard = guard_of(job.worker)
    if job.refusal and not job.is_unsettled:
        return refuse(guard, job.attempt, Outcome(job.refusal), job.skips_store)
    started_at = guard.now()
    decide = guard.screen if job.is_unsettled else guard.start
    verdict = guard.without_store(job.attempt) if job.skips_store else decide(job.attempt)
    if verdict.action != "run":
        return Report(verdict, store_is_silent=not job.skips_store and guard.access.is_silent)
    task = guard.runtime.app.tasks[name]
    lineage.follow(task)
    with continued(headers):
        has_failed, result, _ = traced = trace(name, task_id, headers, *body)
    raised = exception_in(result) if has_failed else None
    outcome = outcome_of(raised, guard.runtime.settings, guard.now(), can_requeue=task.acks_late)
    outcome = outcome._replace(started_at=started_at)
    # A slow store must not turn a task that ended in time into one that did not.
    elapsed = (guard.now() - started_at).total_seconds()
    has_time = not job.time_limit or elapsed + LONGEST_CALL_SECONDS < job.time_limit
    if verdict != UNRECORDED and has_time:
        with suppress(StoreUnavailable):
            guard.finish(job.attempt, outcome)
            return Report(verdict, traced)
    return Report(verdict, traced, outcome, not job.skips_store and guard.access.is_silent)


def refuse(guard: Guard, attempt: Attempt, outcome: Outcome, skips_store: bool) -> Report:
    """Records that a task cannot run. A verdict to run means that this delivery may say so."""
    try:
        verdict = guard.without_store(attempt) if skips_store else guard.finish(attempt, outcome)
    except StoreUnavailable as error:
        verdict = guard.without_store(attempt, error)
    unrecorded = outcome if verdict == UNRECORDED else None
    return Report(verdict, None, unrecorded, not skips_store and guard.access.is_silent)


def exception_in(info: Any) -> object:
    """The exception in billiard's `ExceptionInfo`, which may wrap it with its traceback."""
    exception = getattr(info, "exception", info)
    return exception.exc if isinstance(exception, ExceptionWithTraceback) else exception
