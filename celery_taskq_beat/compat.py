"""What may change between versions of Celery, 5.3 to 5.7, and of the libraries that it brings.

This module uses private names of Celery, kombu and dateutil, on behalf of the modules that need
only one or two. The `per-file-ignores` in pyproject.toml list the few others that may use them.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import celery
from celery import _state, canvas
from kombu import Connection, serialization

_CELERY: tuple[int, int] = celery.VERSION[:2]

# The `ignore_result` header that `send_task` writes for a task that the app lacks.
DEFAULT_IGNORE_RESULT = None if _CELERY >= (5, 7) else False

# The class of every chain. `celery.chain` is a subclass, whose constructor may return a chord.
Chain: Any = canvas._chain

# The tasks that this thread is running, innermost on top.
TASK_STACK: Any = _state._task_stack


def current_app() -> celery.Celery:
    """The app itself. `celery.current_app` is a proxy, which differs from thread to thread."""
    return celery.current_app._get_current_object()


def existing_apps() -> list[celery.Celery]:
    return list(_state._get_active_apps())


def on_app_finalize(callback: Callable[[celery.Celery], None]) -> None:
    """Calls it for every app that is finalized from now on, as `shared_task` does."""
    _state.connect_on_app_finalize(callback)


def app_of_signature(signature: canvas.Signature) -> celery.Celery | None:
    """Unlike `signature.app`, it does not fall back on the current app."""
    return signature._app or (signature._type and signature._type.app)


def lazy_function(lazy: Any) -> Any:
    """The function that a `BeatLazyFunc` calls."""
    return lazy._func


def send_options(task: celery.Task) -> Mapping[str, Any]:
    """The options for `apply_async` that a task declares, such as its queue."""
    options: Mapping[str, Any] = task._get_exec_options()
    return options


def repr_levels(app: celery.Celery) -> int | None:
    """How deep the `argsrepr` and `kwargsrepr` headers show nested arguments."""
    levels: int | None = app.conf.task_repr_maxlevels if _CELERY >= (5, 7) else 3
    return levels


def model_dumper(task: celery.Task | None) -> Callable[[Any, Any], tuple[Any, Any]] | None:
    """What `apply_async` turns Pydantic arguments into plain data with, from Celery 5.7 on."""
    return getattr(task, "_dump_pydantic_arguments", None)


def encoder_of(serializer: str) -> Any:
    """Its content type, content encoding and function."""
    return serialization.registry._encoders[serializer]


def decoder_of(content_type: str) -> Any:
    return serialization.registry._decoders[content_type]


def unsigned_serializer(serializer: Any) -> Any:
    """For `auth`, the serializer whose output it signs. Any other is returned as it is."""
    if serializer == "auth" and (signer := serialization.registry._encoders.get("auth")):
        return getattr(getattr(signer.encoder, "__self__", None), "_serializer", serializer)
    return serializer


def stop_wrapping_errors(connection: Connection) -> None:
    """Otherwise `send_task` reports a bad option's KeyError as an error of the broker."""
    connection._reraise_as_library_errors = nullcontext


def file_of_dateutil_zone(zone: object) -> str | None:
    return getattr(zone, "_filename", None)


@contextmanager
def replaced_method(target: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Gives one object another method for a while, which Celery's own code then calls."""
    own = vars(target)
    before, own[name] = own.get(name), method
    try:
        yield
    finally:
        del own[name]
        if before:
            own[name] = before
