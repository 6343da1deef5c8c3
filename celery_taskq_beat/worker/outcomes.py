"""Reads the outcome of an attempt from what its task raised."""

from datetime import datetime, timedelta

from celery.exceptions import Ignore, MaxRetriesExceededError, Retry, WorkerLostError

from celery_taskq_beat.model.values import printable
from celery_taskq_beat.rules.attempts import Outcome
from celery_taskq_beat.settings import Settings

_MESSAGE_LENGTH = 500


def outcome_of(
    raised: object, settings: Settings, now: datetime, handover: Outcome | None = None
) -> Outcome:
    """`raised` is `None` for a task that returned. With a `handover`, the fire goes on."""
    if isinstance(raised, Retry):
        error = describe(raised.exc, settings) if raised.exc else None
        return Outcome("retrying", error, _resume_at(raised.when, now))
    if raised is None or isinstance(raised, Ignore):
        return handover or Outcome("ignored" if raised else "succeeded")
    is_lost = isinstance(raised, WorkerLostError | SystemExit)
    outcome = handover or Outcome("lost" if is_lost else "failed")
    return outcome._replace(error=describe(raised, settings))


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
