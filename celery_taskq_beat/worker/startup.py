"""Hooks into a starting worker. Nothing heavy is loaded until the first message of a fire."""

import os
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from celery import Celery, bootsteps

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.headers import FIRE
from celery_taskq_beat.model import Policy
from celery_taskq_beat.settings import read_settings

if TYPE_CHECKING:
    from celery_taskq_beat.worker.reception import Reception

POLLER = "celery.chord_unlock"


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
    has_url = read_settings(app).url is not None
    if has_url or any(
        hasattr(task, rule) for task in app.tasks.values() for rule in Policy._fields
    ):
        from celery_taskq_beat import admission
        from celery_taskq_beat.runtime import Runtime

        Runtime.of(app).database.engine  # noqa: B018  It finds a missing driver, unconnected.
        admission.check_tasks(app)


class GuardStep(bootsteps.Step):
    """Turns the messages of fires aside, at the price of one look at the others' headers."""

    def __init__(self, consumer: Any, **_: object) -> None:
        self._consumer = consumer
        consumer.update_strategies = partial(self._update_strategies, consumer.update_strategies)
        consumer.on_unknown_task = partial(self._on_unknown_task, consumer.on_unknown_task)

    @cached_property
    def _reception(self) -> "Reception":
        from celery_taskq_beat.worker.reception import Reception

        return Reception(self._consumer)

    def _update_strategies(self, original: Callable[[], None]) -> None:
        original()
        if "_reception" in vars(self):  # After a lost connection, the broker has them again.
            self._reception.keeper.lookout.forget_all()
        strategies = self._consumer.strategies
        for name in self._consumer.app.tasks:
            strategies[name] = self._diverting(name, strategies[name])

    def _diverting(self, name: str, usual: Callable[..., Any]) -> Callable[..., Any]:
        guarded = None

        def handle(message: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal guarded
            if FIRE in (message.headers or ()) or (name == POLLER and polled_headers(message)):
                guarded = guarded or self._reception.strategy_for(name)
                return guarded(message, *args, **kwargs)
            return usual(message, *args, **kwargs)

        return handle

    def _on_unknown_task(
        self, original: Callable[..., None], body: Any, message: Any, error: Exception
    ) -> None:
        if FIRE not in (message.headers or ()) or self._reception.may_fail(message, error):
            original(body, message, error)


def polled_headers(message: Any) -> dict[str, Any] | None:
    """The headers of the body that Celery's chord poller waits to send, if it is a fire's."""
    try:
        task = message.payload[0][1]
        while task.get("subtask_type") in ("chain", "group", "chord"):
            task = task["kwargs"].get("body") or task["kwargs"]["tasks"][0]
        headers: dict[str, Any] = task["options"]["headers"]
        return headers if FIRE in headers else None
    except (AttributeError, LookupError, TypeError):
        return None
