"""The scheduler that Celery runs."""

import gc
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from celery import Celery, beat

from celery_taskq_beat.beat.entry_hooks import EntryHooks, idle_overrides
from celery_taskq_beat.beat.liveness import Pulse
from celery_taskq_beat.beat.presence import open_store
from celery_taskq_beat.beat.tick import Beat
from celery_taskq_beat.beat.waking import Waker
from celery_taskq_beat.errors import StoreUnavailable
from celery_taskq_beat.publisher import Publisher
from celery_taskq_beat.publisher.first_sends import FirstSends
from celery_taskq_beat.publisher.survey import BrokerSurveyor
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.schedules.registry import note_start_of_beat
from celery_taskq_beat.threads import close_django_connections

logger = logging.getLogger(__name__)

# At Python's usual 700, the collector would walk each batch of a burst many times over.
_OBJECTS_BETWEEN_COLLECTIONS = 10_000
# While another thread computes, the tick waits this many seconds for the GIL after each answer
# from the store. Python's usual is 0.005.
_SWITCH_INTERVAL = 0.0001
_STORE_TIMEOUT = 10
_NO_MORE_SLEEP = 1e-6  # After a sleep of 0, Celery would never call `sync`.


class Scheduler(beat.Scheduler):
    """The beat scheduler. Start it with `celery beat -S celery_taskq_beat.Scheduler`."""

    def __init__(
        self, app: Celery, *args: Any, schedule_filename: str | None = None, **kwargs: Any
    ) -> None:
        self._runtime = Runtime(app, schedule_filename=schedule_filename)
        self._database = self._runtime.database.with_timeout(_STORE_TIMEOUT)
        self._pulse = Pulse(app)
        self._hooks = EntryHooks(self, Scheduler.apply_async)
        self._beat: Beat | None = None
        self._waker: Waker | None = None
        self._is_ticking = False
        self._postponed_signal: int | None = None
        self._celery_handlers: dict[int, Any] = {}
        self.max_interval = self._runtime.settings.tick_interval.total_seconds()
        super().__init__(app, *args, **kwargs)

    @property
    def info(self) -> str:
        return f"    . store -> {self._database}"

    def setup_schedule(self) -> None:
        """Declarations are read at the first tick, after `beat_init` receivers add theirs."""
        self._runtime.install()
        note_start_of_beat(self.app)
        # The tick reports an outage, and keeps trying.
        with _exiting_on_signals(), suppress(StoreUnavailable):
            open_store(self._runtime, self._database)

    def tick(self, *_args: Any, **_kwargs: Any) -> float:
        running = self._beat or self._start()
        self._pulse.touch()
        running.alarm.clear()
        self._is_ticking = True
        try:
            sleep = min(running.tick(), self.max_interval)
        finally:
            self._is_ticking = False
            close_django_connections()
        if self._postponed_signal:
            self._on_signal(self._postponed_signal, None)
        if running.backoff.is_waiting or not sleep:
            return float(sleep)
        if running.factories.is_busy:
            sleep = min(sleep, running.factories.seconds_to_next_expiry())
        running.alarm.wait(sleep)
        return _NO_MORE_SLEEP

    def apply_async(self, entry: beat.ScheduleEntry, *args: Any, **kwargs: Any) -> Any:
        """Celery's `apply_entry` ends here. Any other caller sends a plain task, as it would."""
        if self._hooks.is_running:
            return self._hooks.take(entry)
        return super().apply_async(entry, *args, **kwargs)

    def close(self) -> None:
        running, self._beat = self._beat, None
        if self._waker:
            self._waker.close()
        if running:
            running.close()
        self._pulse.stop()
        super().close()

    def _start(self) -> Beat:
        for name in idle_overrides(type(self), Scheduler):
            logger.warning(
                "%s is never called by this scheduler, so it has no effect. Override apply_entry "
                "to see or change each fire, and setup_schedule to add entries.",
                name,
            )
        publisher = Publisher(self.app, FirstSends(self._runtime, self._database), self._hooks)
        surveyor = None if self.app.conf.task_always_eager else BrokerSurveyor(self.app)
        self._beat = Beat(self._runtime, self._database, publisher, self.data, surveyor)
        own_pool = self._database.with_timeout(_STORE_TIMEOUT)
        self._waker = Waker(self._runtime, own_pool, self._beat.alarm)
        sys.setswitchinterval(_SWITCH_INTERVAL)
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        gc.freeze()  # Collections during a burst then pass over the app and its declarations.
        self._celery_handlers = self._celery_handlers or _take_over_signals(self._on_signal)
        return self._beat

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        """Celery's handler exits at once, so a first signal waits for the batch in hand."""
        if self._is_ticking and self._beat and not self._postponed_signal:
            self._postponed_signal = number
            self._beat.is_stopping = True
        elif callable(handler := self._celery_handlers[number]):
            handler(number, frame)
        else:
            raise SystemExit


def _take_over_signals(handler: Callable[[int, FrameType | None], None]) -> dict[int, Any]:
    """Gives the handlers that it replaced. Only the main thread has any."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {
        number: signal.signal(number, handler)
        for number in (signal.SIGTERM, signal.SIGINT)
        if signal.getsignal(number) not in (signal.SIG_IGN, None)
    }


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Celery's handler closes the scheduler. While there is none yet it builds a second one, which
    would start a migration inside the one that it interrupted.
    """
    received = []

    def leave(number: int, _frame: FrameType | None) -> None:
        received.append(number)
        raise SystemExit

    replaced = _take_over_signals(leave)
    try:
        yield
    finally:
        for number, handler in replaced.items():
            signal.signal(number, handler)
        if received:  # A finalizer may have swallowed the exit, or a library replaced it.
            raise SystemExit
