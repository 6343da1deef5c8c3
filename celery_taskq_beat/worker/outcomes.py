"""Reads the outcome of an attempt from what its task raised."""

from datetime import datetime, timedelta

from celery.exceptions import Ignore, MaxRetriesExceededError, Reject, Retry

from celery_taskq_beat.rules.attempts import Outcome
from celery_taskq_beat.settings import Settings
from celery_taskq_beat.values import printable

_MESSAGE_LENGTH = 500


class Replaced(Ignore):
    """The `Ignore` with which `Task.replace` ends, when the replacement is part of the fire."""

    pause = 0  # the replacement's longest countdown


def outcome_of(
    raised: object, settings: Settings, now: datetime, *, can_requeue: bool = False
) -> Outcome:
    """`raised` is `None` for a task that returned."""
    if raised is None:
        return Outcome("succeeded")
    if isinstance(raised, Replaced):
        return Outcome("replaced", resume_at=now + timedelta(seconds=raised.pause))
    if isinstance(raised, Ignore):
        return Outcome("ignored")
    if isinstance(raised, Retry):
        error = describe(raised.exc, settings) if raised.exc else None
        return Outcome("retrying", error, _resume_at(raised.when, now))
    is_requeued = isinstance(raised, Reject) and raised.requeue and can_requeue
    return Outcome("requeued" if is_requeued else "failed", describe(raised, settings))


def describe(error: object, settings: Settings) -> str:
    """The type and a short message. A message may quote the arguments, which keys keep secret."""
    kind = printable(type(error).__name__)
    if settings.encryption_keys or isinstance(error, MaxRetriesExceededError):
        return kind  # Celery words that error with the task's arguments.
    try:
        message = printable(str(error)[: _MESSAGE_LENGTH + 1])
    except Exception:
        return kind
    if len(message) > _MESSAGE_LENGTH:
        message = f"{message[: _MESSAGE_LENGTH - 3]}..."
    return f"{kind}: {message}" if message else kind


def _resume_at(when: object, now: datetime) -> datetime:
    if isinstance(when, datetime):
        return max(now, when if when.tzinfo else when.replace(tzinfo=now.tzinfo))
    return now + timedelta(seconds=max(0, when) if isinstance(when, int | float) else 0)
