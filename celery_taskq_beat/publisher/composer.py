"""Has Celery turn a fire into broker messages, exactly as stock beat's would be."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

from celery import Celery
from celery.backends.rpc import RPCBackend

from celery_taskq_beat import canvas
from celery_taskq_beat.headers import headers_of
from celery_taskq_beat.model import Call, Outgoing
from celery_taskq_beat.publisher.diversion import Diversion
from celery_taskq_beat.publisher.recorder import Parcel, Recorder
from celery_taskq_beat.publisher.shortcut import Shortcuts

Around = Callable[[Outgoing, dict[str, Any]], AbstractContextManager[Any]]
Step = Callable[[Outgoing, dict[str, Any]], None]


class Composer:
    """Composes one batch."""

    def __init__(
        self, app: Celery, recorder: Recorder, diversion: Diversion, around: Around | None
    ) -> None:
        self._app = app
        self._recorder = recorder
        self._diversion = diversion
        self._around = around
        self._shortcuts = Shortcuts(app, diversion.backend)
        self._has_reply_queue = isinstance(diversion.backend, RPCBackend)

    def parcels_of(self, message: Outgoing) -> list[Parcel]:
        parcels: list[Parcel] = []
        self._recorder.parcels = parcels
        _with_headers(message, self._around, self._compose)
        if self._has_reply_queue and message.fire.source == "call" and parcels:
            # Only the caller of `.delay()` reads replies. In beat they would pile up.
            parcels[0].declare = [*parcels[0].declare, self._app.backend.binding]
        return parcels

    def _compose(self, message: Outgoing, headers: dict[str, Any]) -> None:
        fire, _, call = message
        options = call.options and _options_of(call)
        shortcut = None if call.canvas else self._shortcuts.find(call.actor, options)
        if shortcut:
            args, kwargs = list(call.args), dict(call.kwargs)
            shortcut.compose(self._recorder, fire.task_id, args, kwargs, headers)
        else:
            with self._diversion.to(self._recorder):
                _apply(self._app, message, headers, self._recorder)


def runs_eagerly(app: Celery, call: Call) -> bool:
    """Under `task_always_eager`. A name that the app lacks is still sent."""
    return bool(call.canvas) or call.actor in app.tasks


def run_eagerly(app: Celery, around: Around | None, message: Outgoing) -> list[Parcel]:
    _with_headers(message, around, lambda _, headers: _apply(app, message, headers, None))
    return []


def _with_headers(message: Outgoing, around: Around | None, step: Step) -> None:
    headers = headers_of(message.fire, message.copy)
    if users := message.call.options.get("headers"):
        headers = {**users, **headers}
    if around is None:
        step(message, headers)
    else:
        with around(message, headers):
            step(message, headers)


def _apply(app: Celery, message: Outgoing, headers: dict[str, Any], producer: Any) -> None:
    fire, _, call = message
    if call.canvas:
        canvas.prepare(app, call, fire, headers).apply_async(producer=producer)
        return
    options = {**_options_of(call), "task_id": fire.task_id, "headers": headers}
    if task := app.tasks.get(call.actor):
        send = getattr(task, "send_admitted", None) if fire.source == "call" else None
        (send or task.apply_async)(list(call.args), dict(call.kwargs), producer=producer, **options)
    else:
        app.send_task(call.actor, list(call.args), dict(call.kwargs), producer=producer, **options)


def _options_of(call: Call) -> dict[str, Any]:
    return {
        name: value.total_seconds() if isinstance(value, timedelta) else value
        for name, value in call.options.items()
        if name != "headers"
    }
