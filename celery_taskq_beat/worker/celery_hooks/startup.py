"""Hooks into a starting worker. Nothing heavy is loaded until there is a store or a fire."""

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from celery import Celery, bootsteps

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.model import Policy
from celery_taskq_beat.model.headers import FIRE, POLLER
from celery_taskq_beat.settings import read_settings
from celery_taskq_beat.worker.celery_hooks.chord_poller import polled_headers

if TYPE_CHECKING:
    from celery_taskq_beat.worker.celery_hooks.reception import Reception

_LOOK_SECONDS = 2  # for beat's default file


def set_up(worker: Any) -> None:
    app = worker.app
    _adopt_schedule_file(app, getattr(worker, "schedule_filename", None))
    try:
        _check(app)
    except InvalidInput as error:
        # Celery logs an ordinary exception from a signal handler, and goes on.
        raise SystemExit(f"celery-taskq-beat: {error}") from None
    app.steps["consumer"].add(GuardStep)


def _adopt_schedule_file(app: Celery, filename: str | None) -> None:
    """`worker -s FILE` moves the default store, also for the pool's processes."""
    if filename and filename != app.conf.beat_schedule_filename:
        namespace = f"{app.namespace.rstrip('_')}_" if app.namespace else ""
        setting = f"{namespace}beat_schedule_filename"
        app.conf[setting.upper() if namespace.isupper() else setting] = os.path.abspath(filename)


def _check(app: Celery) -> None:
    settings = read_settings(app)
    if settings.url or any(
        hasattr(task, rule) for task in app.tasks.values() for rule in Policy._fields
    ):
        from celery_taskq_beat.fires import admission
        from celery_taskq_beat.runtime import Runtime

        if settings.guard:
            Runtime.of(app).database.engine  # noqa: B018  It finds a missing driver, unconnected.
        admission.check_tasks(app)


class GuardStep(bootsteps.StartStopStep):
    """Turns the messages of fires aside, at the price of one look at the others' headers."""

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Any, **_: object) -> None:
        self.reception: Reception | None = None
        self._consumer = consumer
        self._timer: Any = None
        self._queue = ""  # of the message that is being received
        consumer.update_strategies = partial(self._update_strategies, consumer.update_strategies)
        consumer.on_unknown_task = partial(self._on_unknown_task, consumer.on_unknown_task)

    def start(self, consumer: Any) -> None:
        self._watch_queues(consumer.task_consumer)
        if self.reception:
            self.reception.start()
        elif not self._open_if_guarded():
            self._timer = consumer.timer.call_repeatedly(_LOOK_SECONDS, self._open_if_guarded)

    def stop(self, _consumer: Any) -> None:
        if self._timer:
            self._timer.cancel()
        if self.reception:
            self.reception.stop()

    def shutdown(self, consumer: Any) -> None:
        self.stop(consumer)
        if self.reception:
            self.reception.leave()

    def _open_if_guarded(self) -> bool:
        """Beat takes a worker that has not registered for one without the guard."""
        app = self._consumer.app
        settings, file = read_settings(app), f"{app.conf.beat_schedule_filename}.sqlite3"
        if not self.reception and settings.guard and (settings.url or os.path.exists(file)):
            self._open()
        return self.reception is not None

    def _open(self) -> "Reception":
        if self.reception is None:
            from celery_taskq_beat.worker.celery_hooks.reception import Reception

            self.reception = Reception(self._consumer)
            self.reception.start()
        self.reception.queue = self._queue
        return self.reception

    def _watch_queues(self, tasks: Any) -> None:
        """A message does not say which queue it came from, so each queue gets its own callback."""
        consume, receive = tasks._basic_consume, tasks._receive_callback

        def consume_noting(queue: Any, *args: Any, **kwargs: Any) -> Any:
            def on_message(message: Any) -> Any:
                self._queue = queue.name
                return receive(message)

            tasks._receive_callback = on_message
            return consume(queue, *args, **kwargs)

        tasks._basic_consume = consume_noting

    def _update_strategies(self, original: Callable[[], None]) -> None:
        original()
        strategies = self._consumer.strategies
        for name in self._consumer.app.tasks:
            strategies[name] = self._diverting(name, strategies[name])

    def _diverting(self, name: str, usual: Callable[..., Any]) -> Callable[..., Any]:
        guarded = None

        def handle(message: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal guarded
            if FIRE in (message.headers or ()) or (name == POLLER and polled_headers(message)):
                reception = self._open()
                guarded = guarded or reception.strategy_for(name)
                return guarded(message, *args, **kwargs)
            return usual(message, *args, **kwargs)

        return handle

    def _on_unknown_task(
        self, original: Callable[..., None], body: Any, message: Any, error: Exception
    ) -> None:
        if FIRE not in (message.headers or ()) or self._open().may_fail(message, error):
            original(body, message, error)
