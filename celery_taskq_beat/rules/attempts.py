"""One delivery of one of a fire's tasks, as its headers describe it, and how it can end."""

import re
import secrets
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal, NamedTuple

from celery_taskq_beat.headers import COPY, FIRE
from celery_taskq_beat.values import MAX_COUNT

# Names the one task that the other headers are meant for, as tasks may hand theirs to children.
BINDING = "taskq_task"
# On a message that a worker has put back: its doubt.
POSTPONED = "taskq_postponed"

_FIRE_ID = re.compile(r"[\w-]{1,36}", re.ASCII)

# `requeued` comes back as the same attempt, `retrying` as the next one. `ignored` ends a branch
# without an error. `replaced` lives on in other tasks.
Ending = Literal[
    "succeeded", "failed", "revoked", "expired", "lost",
    "retrying", "requeued", "ignored", "replaced",
]  # fmt: skip

# Why a delivery must not run without the store: another delivery of the same attempt may have
# run, or it has been waiting behind a fire that it must not overlap.
Doubt = Literal["repeat", "behind"]


class Member(NamedTuple):
    """A task's place in a canvas."""

    id: str
    is_last: bool  # nothing of the canvas follows it
    ends: int  # how many last tasks the canvas has
    pause: int  # the longest countdown in the canvas, in seconds
    fire_task_id: str
    actor: str
    is_poller: bool = False  # Celery's own task that waits for a chord's header


class Attempt(NamedTuple):
    fire_id: str
    copy: int
    retries: int
    token: str  # tells this delivery from any other
    member: Member | None = None
    doubt: Doubt | None = None


class Outcome(NamedTuple):
    ending: Ending
    error: str | None = None
    resume_at: datetime | None = None  # when its retry or replacement is due
    # By the worker's clock, for an outcome that is recorded after the fact.
    started_at: datetime | None = None
    finished_at: datetime | None = None


def binding(fire_id: str, task_id: str, member: Member | None = None) -> dict[str, Any]:
    return {BINDING: {"fire": fire_id, "task": task_id, "member": member and member._asdict()}}


def bound_task(headers: Mapping[str, Any]) -> str | None:
    """The task id that the headers are for. A fire's only task is bound when it is received."""
    task_id: str | None = _binding_in(headers).get("task")
    return task_id


def attempt_of(
    headers: Mapping[str, Any] | None,
    task_id: str,
    retries: int = 0,
    *,
    is_redelivered: bool = False,
) -> Attempt | None:
    """A new attempt, or `None` unless the headers make this very task part of a fire."""
    if not headers or FIRE not in headers or bound_task(headers) not in (None, task_id):
        return None
    try:
        copy, retries = int(headers[COPY]), int(retries or 0)
        place = _binding_in(headers).get("member")
        member = Member._make(place[field] for field in Member._fields) if place else None
        if not _FIRE_ID.fullmatch(headers[FIRE]) or max(abs(copy), abs(retries)) >= MAX_COUNT:
            return None
    except (KeyError, TypeError, ValueError):
        return None
    mark = headers.get(POSTPONED) or None
    is_later_copy = copy > 1 and not retries  # Only the winning copy retries.
    is_repeat = is_redelivered or is_later_copy or mark not in (None, "behind")
    doubt: Doubt | None = "repeat" if is_repeat else mark
    return Attempt(headers[FIRE], copy, retries, secrets.token_hex(16), member, doubt)


def _binding_in(headers: Mapping[str, Any]) -> Mapping[str, Any]:
    found = headers.get(BINDING)
    return found if isinstance(found, dict) and found.get("fire") == headers.get(FIRE) else {}
