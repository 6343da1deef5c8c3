"""Keeps in its fire what a running task sends in its own name: retries and replacements.

The first such message carries the fire on, in the next turn. Any further one runs aside.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from typing import Any

from celery import Task, current_task, signals
from celery.exceptions import Ignore

from celery_taskq_beat.fires import canvas
from celery_taskq_beat.model.headers import POLLER
from celery_taskq_beat.rules.attempts import Attempt, Outcome, attempt_of, binding, binding_in

# For each run in this process, by its token: how it has handed the fire on, if it has.
_handovers: dict[str, list[Outcome]] = {}


def bind(headers: dict[str, Any], attempt: Attempt, task_id: str, name: str) -> None:
    """Ties a request's headers to its run, so that they mean nothing to a child."""
    if (member := attempt.member) and not member.actor:
        member = member._replace(fire_task_id=task_id, actor=name)
    headers.update(binding(attempt.fire_id, task_id, member, run=attempt.token, turn=attempt.turn))
    # Sentry and ddtrace add this dict, which Celery then shows in place of all other headers.
    if isinstance(nested := headers.get("headers"), dict):
        headers["headers"] = nested | canvas.fire_headers(headers)


@contextmanager
def watching(token: str) -> Iterator[list[Outcome]]:
    """Gives a list that holds the run's handover, once there is one."""
    _connect()
    handovers: list[Outcome] = []
    _handovers[token] = handovers
    try:
        yield handovers
    finally:
        _handovers.pop(token, None)


def follow(task: Task) -> None:
    """Wraps two hooks of this task object, once. They leave runs outside a fire as they are."""
    if not isinstance(task.on_replace, _Hook):
        task.signature_from_request = _Hook(_retry, task, task.signature_from_request)
        task.on_replace = _Hook(_replace, task, task.on_replace)


class _Hook(partial[Any]):
    pass


@cache
def _connect() -> None:
    signals.before_task_publish.connect(_number_the_turn)
    signals.after_task_publish.connect(_note_handover)


def _fields(headers: dict[str, Any], body: Any) -> Any:
    """Protocol 1 has the task's id, retries and eta in the body."""
    return headers if "id" in headers or not isinstance(body, dict) else body


def _number_the_turn(headers: dict[str, Any], body: Any, **_: object) -> None:
    bound, fields = binding_in(headers or {}), _fields(headers or {}, body)
    if not bound or not (attempt := attempt_of(headers, fields.get("id"))):
        return
    more = {}
    if "run" in bound:
        more["extra_turns"] = bound["turn"] + 1 - int(fields.get("retries") or 0)
        if _handovers.get(bound["run"]) == []:
            more["follows"] = bound["run"]
    elif not (attempt.member and _runs_aside(attempt.fire_id)):
        return
    member = attempt.member if "follows" in more else attempt.aside(attempt.token).member
    headers.update(binding(attempt.fire_id, bound["task"], member, **more))


def _runs_aside(fire_id: str) -> bool:
    """Whether another run will send the rest of the running task's chain too."""
    if not current_task or current_task.request.chord or current_task.name == POLLER:
        return False  # A chord's body is sent only once.
    headers, task_id = current_task.request.headers or {}, current_task.request.id
    running = attempt_of(headers, task_id)
    if not running or running.fire_id != fire_id:
        return False
    has_handed_over = _handovers.get(binding_in(headers).get("run", ""))
    return bool(has_handed_over or (running.member and running.member.is_aside))


def _note_handover(headers: dict[str, Any] | None = None, body: Any = None, **_: object) -> None:
    handovers = _handovers.get(binding_in(headers or {}).get("follows", ""))
    if headers and handovers is not None:
        eta, now = _fields(headers, body).get("eta"), datetime.now(UTC)
        resume_at = max(now, datetime.fromisoformat(eta).astimezone(UTC)) if eta else now
        handovers.append(Outcome("retrying", resume_at=resume_at))


def _retry(
    task: Task, original: Callable[..., Any], request: Any = None, *args: Any, **options: Any
) -> Any:
    """`retry(headers=...)` would displace ours."""
    running = request or task.request
    if "headers" in options and attempt_of(running.headers, running.id):
        options["headers"] = {**(options["headers"] or {}), **canvas.fire_headers(running.headers)}
    return original(request, *args, **options)


def _replace(task: Task, original: Callable[[Any], Any], replacement: Any) -> Any:
    request = task.request
    attempt = attempt_of(request.headers, request.id)
    if attempt is None:
        return original(replacement)
    handovers = _handovers.get(binding_in(request.headers).get("run", ""), [])
    if handovers:
        attempt = attempt.aside(attempt.token)
    pause = canvas.enlist_replacement(replacement, attempt, request.headers, request.id, task.name)
    try:
        return original(replacement)
    except Ignore:
        resume_at = datetime.now(UTC) + timedelta(seconds=pause)
        handovers.append(Outcome("replaced", resume_at=resume_at))
        raise
