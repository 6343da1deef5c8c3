"""What is known of celery-singleton and celery-once, which take a lock in `apply_async`.

The worker frees that lock when the task ends, so a lock with no message behind it would stay.
"""

import logging
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from celery_taskq_beat import compat
from celery_taskq_beat.publisher.failures import reason_of

logger = logging.getLogger(__name__)


def _is_a(value: object, package: str, name: str) -> bool:
    """Imports nothing: an app that uses the package has imported it."""
    return isinstance(value, getattr(sys.modules.get(package), name, ()))


def is_singleton(task: object) -> bool:
    return _is_a(task, "celery_singleton", "Singleton")


def is_queue_once(task: object) -> bool:
    return _is_a(task, "celery_once", "QueueOnce")


def takes_known_lock(task: object) -> bool:
    return is_singleton(task) or is_queue_once(task)


def means_lock_is_taken(error: Exception) -> bool:
    return _is_a(error, "celery_once", "AlreadyQueued") or _is_a(
        error, "celery_singleton", "DuplicateTaskError"
    )


def holder_in(task: object, answer: object) -> str | None:
    """The id of the task that has the lock, from what `apply_async` returned or raised."""
    if not is_singleton(task):
        return None
    return getattr(answer, "task_id", None)


def release(task: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    try:
        if is_singleton(task):
            task.release_lock(task_args=args, task_kwargs=kwargs)
        if is_queue_once(task):
            task.once_backend.clear_lock(task.get_key(args, kwargs))
    except Exception as error:
        logger.error(
            "%r was not sent, and its lock could not be freed. Remove the lock by hand. %s",
            task.name,
            reason_of(error),
        )


@contextmanager
def already_held(tasks: Iterable[Any]) -> Iterator[None]:
    """Inside, and in this thread alone, these tasks are sent as if they had just got their lock."""
    with ExitStack() as stack:
        for task in filter(takes_known_lock, tasks):
            stack.enter_context(_without_locking(task))
        yield


@contextmanager
def _without_locking(task: Any) -> Iterator[None]:
    granted = {
        "aquire_lock": lambda *_, **__: True,  # celery-singleton's spelling
        "once_backend": SimpleNamespace(raise_or_lock=lambda *_, **__: None),
    }
    twin: Any = object.__new__(type(task.__class__)(task.name, (task.__class__,), granted))
    vars(twin).update(vars(task))
    thread, usual = threading.get_ident(), task.apply_async

    def apply_async(*args: Any, **options: Any) -> Any:
        return (twin.apply_async if threading.get_ident() == thread else usual)(*args, **options)

    with compat.replaced_method(task, "apply_async", apply_async):
        yield
