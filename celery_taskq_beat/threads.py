"""Runs users' code on a thread that cannot keep the process from exiting."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from celery import Celery

Result = TypeVar("Result")


def in_background(
    app: Celery, name: str, call: Callable[..., Result], *args: Any
) -> Future[Result]:
    future: Future[Result] = Future()

    def run() -> None:
        app.set_current()
        try:
            future.set_result(call(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=f"taskq-{name}", daemon=True).start()
    return future
