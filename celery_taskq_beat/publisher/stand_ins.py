"""Lends an app another producer and result backend, in one thread, while a message is composed.

Chains, chords and some overrides drop the `producer` that they are given, and would publish through
the app's pool, with no timeout or confirm. The app's result backend would subscribe to every task
id, for good, and would retry for minutes when its server is down.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from celery import Celery
from celery.backends.rpc import RPCBackend
from celery.exceptions import CeleryError
from celery.local import Proxy
from kombu.exceptions import EncodeError

from celery_taskq_beat.publisher.broker import redis_timeouts
from celery_taskq_beat.publisher.failures import outage_of
from celery_taskq_beat.publisher.recorder import Recorder


class Diversion:
    def __init__(self, app: Celery) -> None:
        self._app = app
        try:
            self.backend = _quiet_backend(app)
        except Exception as error:
            raise outage_of("The result backend", error) from None

    @contextmanager
    def to(self, recorder: Recorder) -> Iterator[None]:
        app, local = self._app, self._app._local
        if "producer_or_acquire" not in vars(app):
            app.producer_or_acquire = partial(_producer_or_acquire, app)
        if self.backend.thread_safe and type(app._backend_cache) is not Proxy:
            shared = app.backend
            app._backend_cache = Proxy(lambda: getattr(local, "backend", None) or shared)
        before = getattr(local, "backend", None), getattr(local, "taskq_recorder", None)
        local.backend, local.taskq_recorder = self.backend, recorder
        try:
            yield
        finally:
            local.backend, local.taskq_recorder = before


def _producer_or_acquire(app: Celery, producer: Any = None) -> Any:
    producer = producer or getattr(app._local, "taskq_recorder", None)
    return type(app).producer_or_acquire(app, producer)


def _quiet_backend(app: Celery) -> Any:
    """A second instance of the app's backend, which awaits no result and fails fast."""
    backend = app._get_backend()
    backend.add_pending_result = backend.remove_pending_result = _ignore
    if isinstance(backend, RPCBackend):
        backend.on_task_call = _ignore
    redis = sys.modules.get("celery.backends.redis")  # Importing it would need redis-py.
    if redis and isinstance(backend, redis.RedisBackend):
        backend.result_consumer.consume_from = _ignore
        backend.retry_policy = {"max_retries": 0}
        timeouts = redis_timeouts(backend.connparams)
        if "path" in backend.connparams:  # a Unix socket
            del timeouts["socket_connect_timeout"]
        backend.connparams.update(timeouts)
    for name in ("apply_chord", "set_chord_size"):
        setattr(backend, name, partial(_write, getattr(backend, name)))
    return backend


def _write(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return method(*args, **kwargs)
    except (CeleryError, EncodeError, NotImplementedError):
        raise  # this backend will never take this chord
    except Exception as error:
        raise outage_of("The result backend", error) from None


def _ignore(first: Any, *args: Any, **kwargs: Any) -> Any:
    return first
