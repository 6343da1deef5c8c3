"""Calls payload factories."""

import asyncio
import inspect
import os
import pkgutil
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar

from celery_taskq_beat.errors import FactoryFailed, InvalidInput
from celery_taskq_beat.fires import context
from celery_taskq_beat.model import Call, values
from celery_taskq_beat.model.rows import LAZY_ARGUMENTS, Identity, ScheduleRow
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.schedules.declarations import with_lazy_values
from celery_taskq_beat.schedules.spec import as_payload
from celery_taskq_beat.threads import close_django_connections, with_own_django_connections


class FactoryMissing(FactoryFailed):
    """The factory cannot be imported."""


class FactoryCall:
    """One call of a schedule's factory. `run` blocks, so it gets a thread of its own."""

    def __init__(
        self,
        runtime: Runtime,
        row: ScheduleRow,
        slot: datetime,
        lazy_calls: Mapping[Identity, Call],
        resolve: Callable[[str], Any] = pkgutil.resolve_name,
    ) -> None:
        self._runtime = runtime
        self._row = row
        self._slot = slot
        self._lazy_calls = lazy_calls
        self._resolve = resolve
        self._awaited: _Awaited | None = None

    def run(self) -> tuple[Call, bytes]:
        """The call and its stored form. Raises `FactoryFailed`, and nothing else."""
        try:
            call = self._make_call()
            return call, self._runtime.codec.encode(call)
        except FactoryFailed:
            raise
        except InvalidInput as error:
            raise self.failure(f"failed: {values.cause(error)}") from None
        except BaseException as error:
            raise self.failure(f"raised {values.cause(error)}") from error
        finally:
            close_django_connections()

    def failure(self, cause: str, kind: type[FactoryFailed] = FactoryFailed) -> FactoryFailed:
        return kind(f"The payload factory {self._row.payload_factory} {cause}")

    def is_blocked_by_another(self) -> bool:
        """Whether it is async, and another factory is blocking the loop that they share."""
        return self._awaited is not None and self._awaited.is_blocked_by_another()

    def cancel(self) -> None:
        """Only an async factory can be stopped."""
        if self._awaited:
            self._awaited.result.cancel()

    def _make_call(self) -> Call:
        row = self._row
        if row.payload_factory == LAZY_ARGUMENTS:
            if row.identity not in self._lazy_calls:
                raise self.failure("needs the app that declares this schedule.", FactoryMissing)
            return with_lazy_values(self._lazy_calls[row.identity])
        call = self._runtime.codec.decode(row.actor, row.payload)
        try:
            factory = self._resolve(str(row.payload_factory))
        except Exception as error:
            raise self.failure(
                f"cannot be imported: {values.cause(error)}", FactoryMissing
            ) from None
        with context.tenant_of(self._runtime.app, call):
            result = factory(slot=self._slot) if _takes_slot(factory) else factory()
        if inspect.isawaitable(result):
            self._awaited = _Awaited(result)
            result = self._awaited.result.result()
        return call._replace(kwargs={**call.kwargs, **as_payload("Its result", result)})


@lru_cache(maxsize=1024)
def _takes_slot(factory: Callable[..., Any]) -> bool:
    try:
        return "slot" in inspect.signature(factory).parameters
    except ValueError:  # a built-in
        return False


class _Awaited:
    """Async factories share one loop, because the clients that they use are tied to a loop."""

    _loops: ClassVar[dict[int, asyncio.AbstractEventLoop]] = {}
    _lock = threading.Lock()

    def __init__(self, awaitable: Awaitable[Any]) -> None:
        self._task: asyncio.Task[Any] | None = None
        self._loop = self._shared_loop()
        self.result: Future[Any] = asyncio.run_coroutine_threadsafe(
            self._run(awaitable), self._loop
        )

    async def _run(self, awaitable: Awaitable[Any]) -> Any:
        self._task = asyncio.current_task()
        try:
            return await with_own_django_connections(awaitable)
        except (SystemExit, KeyboardInterrupt) as error:  # These would stop the loop.
            raise RuntimeError(values.cause(error)) from None

    def is_blocked_by_another(self) -> bool:
        answered = threading.Event()
        self._loop.call_soon_threadsafe(answered.set)
        if self._loops.get(os.getpid()) is self._loop:
            if answered.wait(0.1):
                return False
            del self._loops[os.getpid()]  # It is blocked, so later calls get a new loop.
        return asyncio.current_task(self._loop) not in (None, self._task)

    @classmethod
    def _shared_loop(cls) -> asyncio.AbstractEventLoop:
        with cls._lock:
            if (loop := cls._loops.get(os.getpid())) is None:
                loop = cls._loops[os.getpid()] = asyncio.new_event_loop()
                threading.Thread(target=loop.run_forever, name="taskq-async", daemon=True).start()
            return loop
