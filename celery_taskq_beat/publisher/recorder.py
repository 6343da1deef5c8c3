"""Records what Celery publishes for a fire, so that a `Broker` can send it later.

`Recorder` is a producer that does no I/O. Passing it to Celery is not enough: chains, chords and
some overrides ignore their `producer` and publish through the app's pool, with no timeout or
confirm. So `Interceptor` swaps the app's producer, in the calling thread only. It swaps the result
backend too, since the app's own would subscribe to every task id for good, and would retry for
minutes when its server is down.

This module uses private names of Celery and kombu.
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
from kombu import Producer, Queue
from kombu.exceptions import EncodeError

from celery_taskq_beat.publisher.broker import BrokerMessage, redis_timeouts
from celery_taskq_beat.publisher.failures import outage_of


class Recorder(Producer):
    parts: list[BrokerMessage]
    publishes: list[tuple[Any, dict[str, Any]]] | None = None  # if set, each call of `publish`

    def publish(self, body: Any, *args: Any, **options: Any) -> None:
        options["retry"] = False
        super().publish(body, *args, **options)
        if self.publishes is not None:
            self.publishes.append((body, options))
        if isinstance(body, dict):  # task protocol 1
            self.parts[-1].eta = body.get("eta")

    def _publish(
        self,
        body: Any,
        priority: int | None,
        content_type: str,
        content_encoding: str,
        headers: dict[str, Any],
        properties: dict[str, Any],
        routing_key: str,
        mandatory: bool,
        immediate: bool,
        exchange: str,
        declare: list[Any],
        *timeouts_and_retries: Any,
    ) -> None:
        if isinstance(properties.get("reply_to"), Queue):
            properties["reply_to"] = properties["reply_to"].name
        message = self._channel.prepare_message(
            body, priority, content_type, content_encoding, headers, properties
        )
        is_task = "correlation_id" in properties
        self.parts.append(
            BrokerMessage(
                message, exchange, routing_key, immediate, declare, is_task, headers.get("eta")
            )
        )


def recorder_for(app: Celery, channel: Any) -> Recorder:
    """A recorder that keeps what the app's own producer class adds."""
    own = app.amqp.Producer
    kind = Recorder if own is Producer else type("Recorder", (own, Recorder), {})
    recorder: Recorder = kind(channel, auto_declare=False)
    return recorder


class Interceptor:
    """Gives an app a recorder and a fail-fast result backend, in one thread, for a while."""

    def __init__(self, app: Celery) -> None:
        self._app = app
        try:
            self.backend = _fail_fast_backend(app)
        except Exception as error:
            raise outage_of("The result backend", error) from None

    @contextmanager
    def recording_into(self, recorder: Recorder) -> Iterator[None]:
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


def _fail_fast_backend(app: Celery) -> Any:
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
