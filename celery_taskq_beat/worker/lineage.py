"""Keeps a task's retries and its replacement in its fire."""

from collections.abc import Callable
from functools import partial
from typing import Any

from celery import Task
from celery.exceptions import Ignore

from celery_taskq_beat import canvas
from celery_taskq_beat.rules.attempts import attempt_of
from celery_taskq_beat.worker.outcomes import Replaced


def follow(task: Task) -> None:
    """Wraps two hooks of this task object, once. They leave runs outside a fire as they are."""
    if not isinstance(task.on_replace, _Hook):
        task.signature_from_request = _Hook(_retry, task, task.signature_from_request)
        task.on_replace = _Hook(_replace, task, task.on_replace)


class _Hook(partial[Any]):
    pass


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
    pause = canvas.enlist_replacement(replacement, attempt, request.headers, request.id, task.name)
    try:
        return original(replacement)
    except Ignore as ignore:
        replaced = Replaced(*ignore.args)
        replaced.pause = pause
        raise replaced from None
