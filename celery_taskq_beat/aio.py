"""The storing and reading calls, awaitable.

Each runs the plain call on a thread, so the event loop never waits. With an `AsyncSession` or an
`AsyncConnection` as `connection=`, its statements hop back to the loop and join that transaction.
"""

import asyncio
import contextvars
import functools
import os
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, Concatenate, ParamSpec, TypeVar

from celery import Celery

from celery_taskq_beat import compat
from celery_taskq_beat.api import (
    bulk,
    changes,
    fires,
    maintenance,
    one_offs,
    pauses,
    schedules,
    syncing,
)
from celery_taskq_beat.api.handle import ScheduleFields, ScheduleHandle
from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.fires import context
from celery_taskq_beat.fires.calls import app_of
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store.engine.borrowed import is_async

__all__ = [
    "AsyncScheduleHandle",
    "cancel_many",
    "cancel_scheduled",
    "create_schedule",
    "create_schedules",
    "debounce",
    "get_fire",
    "get_limit",
    "get_schedule",
    "list_changes",
    "list_fires",
    "list_pauses",
    "list_scheduled",
    "list_schedules",
    "pause",
    "reschedule",
    "resend",
    "resend_many",
    "resume",
    "schedule_many",
    "schedule_once",
    "set_limit",
    "sync_schedules",
]

P = ParamSpec("P")
T = TypeVar("T")
Shown = TypeVar("Shown")


@functools.cache
def _threads(_pid: int) -> ThreadPoolExecutor:
    """Each process has its own, since threads do not survive a fork. They start on demand.

    A small pool could fill with calls that wait for a row lock, while the transaction that holds
    it waits for a thread.
    """
    return ThreadPoolExecutor(max_workers=1024, thread_name_prefix="taskq-aio")


class _Bridge:
    """An async connection, as the thread of a plain call uses it."""

    def __init__(self, connection: Any) -> None:
        self.dialect = connection.dialect
        self.engine = connection.sync_engine
        self.get_transaction = connection.sync_connection.get_transaction
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self._requests: asyncio.Queue[tuple[Any, Any, Any] | None] = asyncio.Queue()
        self._answer: Future[Any] = Future()
        self._lock = threading.Lock()
        self._is_abandoned = False

    def execute(self, statement: Any, parameters: Any, *, execution_options: Any) -> Any:
        with self._lock:
            if self._is_abandoned:
                raise CancelledError
            answer = self._answer = Future()
        request = (statement, parameters, execution_options)
        self._loop.call_soon_threadsafe(self._requests.put_nowait, request)
        return answer.result()

    async def serve(self, running: "asyncio.Future[Any]") -> None:
        """Runs the statements in the caller's own task, so that none outlives a cancellation."""
        running.add_done_callback(lambda _: self._requests.put_nowait(None))
        has_written = False
        try:
            while request := await self._requests.get():
                statement, parameters, options = request
                has_written |= statement.is_dml
                try:
                    rows = await self._connection.execute(
                        statement, parameters, execution_options=options
                    )
                except Exception as error:
                    self._answer.set_exception(error)
                else:
                    self._answer.set_result(rows)
        except BaseException:
            running.cancel()
            with self._lock:
                self._is_abandoned = True
                self._answer.cancel()
            if has_written:  # Half a call must not be committed.
                await self._connection.invalidate()
            raise


async def _bridged(options: dict[str, Any]) -> _Bridge | None:
    given = options.get("connection")
    if given is None:
        return None
    if not is_async(given) or not hasattr(given, "execute"):
        raise InvalidInput(
            f"connection is a {type(given).__name__}. Give an AsyncSession or an AsyncConnection, "
            "or use the plain call."
        )
    connection = await given.connection() if hasattr(given, "get_bind") else given
    bridge = options["connection"] = _Bridge(connection)
    return bridge


async def _on_thread(
    bridge: _Bridge | None, call: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    app = compat.current_app()

    def run() -> T:
        app.set_current()
        return call(*args, **kwargs)

    running = asyncio.wrap_future(_threads(os.getpid()).submit(contextvars.copy_context().run, run))
    if bridge:
        await bridge.serve(running)
    return await running


def _same(value: T) -> T:
    return value


def _awaitable(
    call: Callable[P, T], show: Callable[[T], Shown]
) -> Callable[P, Coroutine[Any, Any, Shown]]:
    @functools.wraps(call)
    async def awaitable(*args: P.args, **kwargs: P.kwargs) -> Shown:
        return show(await _on_thread(await _bridged(kwargs), call, *args, **kwargs))

    return awaitable


def _in_callers_context(
    call: Callable[P, Coroutine[Any, Any, T]],
) -> Callable[P, Coroutine[Any, Any, T]]:
    """Reads the context before the first wait: Django keeps a tenant for each thread."""

    @functools.wraps(call)
    async def storing(*args: P.args, **kwargs: P.kwargs) -> T:
        with context.captured(Runtime.of(_likely_app(*args[:1], **kwargs))):
            return await call(*args, **kwargs)

    return storing


def _likely_app(first: Any = None, /, app: Any = None, **named: Any) -> Celery:
    """The app that the plain call will find. An iterator is not read here: it may block."""
    for name in ("actor", "signature", "one_offs", "specs"):
        first = named.get(name) if first is None else first
    if isinstance(first, list | tuple) and first:
        first = getattr(first[0], "actor", None)
    return app_of(first, app if isinstance(app, Celery) else None)


class Listing(Coroutine[Any, Any, list[T]]):
    """`await` gives a list, and `async for` reads a page at a time.

    It is a whole coroutine so that `asyncio.run` and `create_task` take it too.
    """

    def __init__(self, items: AsyncGenerator[T, None]) -> None:
        self._items = items

    def __aiter__(self) -> "Listing[T]":
        return self

    async def __anext__(self) -> T:
        return await anext(self._items)

    async def aclose(self) -> None:
        await self._items.aclose()

    @functools.cached_property
    def _whole(self) -> Coroutine[Any, Any, list[T]]:
        async def collect() -> list[T]:
            return [item async for item in self._items]

        return collect()

    def __await__(self) -> Generator[Any, Any, list[T]]:
        return self._whole.__await__()

    def send(self, value: Any) -> Any:
        return self._whole.send(value)

    def throw(self, *error: Any) -> Any:
        return self._whole.throw(*error)

    def close(self) -> None:
        self._whole.close()


def _streamed(
    call: Callable[P, Iterator[T]], show: Callable[[T], Shown]
) -> Callable[P, Listing[Shown]]:
    async def stream(*args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[Shown, None]:
        bridge = await _bridged(kwargs)
        items = await _on_thread(bridge, call, *args, **kwargs)
        while page := await _on_thread(bridge, lambda: list(islice(items, 1000))):
            for item in page:
                yield show(item)

    @functools.wraps(call)
    def listing(*args: P.args, **kwargs: P.kwargs) -> Listing[Shown]:
        return Listing(stream(*args, **kwargs))

    return listing


def _method(
    method: Callable[Concatenate[ScheduleHandle, P], T],
) -> Callable[Concatenate["AsyncScheduleHandle", P], Coroutine[Any, Any, Any]]:
    @functools.wraps(method)
    async def awaitable(self: "AsyncScheduleHandle", /, *args: P.args, **kwargs: P.kwargs) -> Any:
        handle = ScheduleHandle(self._runtime, self.row)
        result = await _on_thread(await _bridged(kwargs), method, handle, *args, **kwargs)
        self.row = handle.row
        return self if result is handle else result

    return awaitable


class AsyncScheduleHandle(ScheduleFields):
    """`ScheduleHandle`, with methods to await."""

    refresh = _method(ScheduleHandle.refresh)
    enable = _method(ScheduleHandle.enable)
    disable = _method(ScheduleHandle.disable)
    update = _method(ScheduleHandle.update)
    delete = _method(ScheduleHandle.delete)
    skip_next = _method(ScheduleHandle.skip_next)
    unskip = _method(ScheduleHandle.unskip)
    run_now = _method(ScheduleHandle.run_now)
    backfill = _method(ScheduleHandle.backfill)
    pending_backfills = _method(ScheduleHandle.pending_backfills)
    cancel_backfills = _method(ScheduleHandle.cancel_backfills)
    next_slots = _method(ScheduleHandle.next_slots)
    history = _method(ScheduleHandle.history)
    skipped = _method(ScheduleHandle.skipped)
    changes = _method(ScheduleHandle.changes)


def _handle(handle: ScheduleHandle) -> AsyncScheduleHandle:
    return AsyncScheduleHandle(handle._runtime, handle.row)


def _handles(handles: list[ScheduleHandle]) -> list[AsyncScheduleHandle]:
    return [_handle(handle) for handle in handles]


schedule_once = _in_callers_context(_awaitable(one_offs.schedule_once, _same))
schedule_many = _in_callers_context(_awaitable(one_offs.schedule_many, _same))
debounce = _in_callers_context(_awaitable(one_offs.debounce, _same))
cancel_scheduled = _awaitable(one_offs.cancel_scheduled, _same)
list_scheduled = _streamed(one_offs.list_scheduled, _same)
create_schedule = _in_callers_context(_awaitable(schedules.create_schedule, _handle))
create_schedules = _in_callers_context(_awaitable(schedules.create_schedules, _handles))
sync_schedules = _in_callers_context(_awaitable(syncing.sync_schedules, _same))
get_schedule = _awaitable(schedules.get_schedule, _handle)
list_schedules = _streamed(schedules.list_schedules, _handle)
get_fire = _awaitable(fires.get_fire, _same)
list_fires = _streamed(fires.list_fires, _same)
list_changes = _streamed(changes.list_changes, _same)
resend = _awaitable(fires.resend, _same)
cancel_many = _awaitable(bulk.cancel_many, _same)
resend_many = _awaitable(bulk.resend_many, _same)
list_pauses = _awaitable(pauses.list_pauses, _same)
pause = _awaitable(pauses.pause, _same)
resume = _awaitable(pauses.resume, _same)
reschedule = _awaitable(one_offs.reschedule, _same)
get_limit = _awaitable(maintenance.get_limit, _same)
set_limit = _awaitable(maintenance.set_limit, _same)
