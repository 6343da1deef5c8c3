"""Gives psycopg the read timeout that it lacks: a frozen server would hold a call for ever."""

import time
from collections.abc import Generator
from typing import Any

import psycopg


def connection_class(timeout: float) -> type[psycopg.Connection[Any]]:
    class TimedConnection(psycopg.Connection[Any]):
        def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
            return super().wait(self._bounded(gen), *args, **kwargs)

        def _bounded(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
            # psycopg resumes its generators at short intervals even when the socket is silent.
            deadline = time.monotonic() + timeout
            try:
                wanted = next(steps)
                while True:
                    ready = yield wanted
                    if not ready and time.monotonic() > deadline:
                        self.close()
                        raise psycopg.OperationalError(f"no answer within {timeout:g} s")
                    wanted = steps.send(ready)
            except StopIteration as finished:
                return finished.value

    return TimedConnection
