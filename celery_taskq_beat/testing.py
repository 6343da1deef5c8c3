"""A manual clock and beat, for testing schedules with no broker and no waiting."""

import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Self

from celery import Celery

from celery_taskq_beat.beat.presence import open_store
from celery_taskq_beat.beat.tick import Beat
from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.fires.calls import app_of
from celery_taskq_beat.model import Outgoing, Source, values
from celery_taskq_beat.model.headers import headers_of
from celery_taskq_beat.publisher import Published
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import due
from celery_taskq_beat.worker.inline import run_inline

__all__ = ["FiredTask", "ManualBeat", "ManualClock"]


class ManualClock:
    """Stands in for the database's clock. A factory may advance it, to play at being slow."""

    def __init__(self, start: datetime | str | None = None) -> None:
        self._start = self._now = values.instant("start", start or datetime.now(UTC))
        self._jumped = timedelta()
        self._lock = threading.Lock()

    def now(self) -> datetime:
        return self._now

    def monotonic(self) -> float:
        return (self._now - self._start - self._jumped).total_seconds()

    def advance(self, by: timedelta | float = 0, **units: float) -> None:
        """Lets time pass with no tick, as while beat is down. `units` are `timedelta`'s."""
        with self._lock:
            self._now += values.duration("The time to advance", by) + _span(units)

    def set(self, moment: datetime | str) -> None:
        """Jumps, in either direction, as a clock that is corrected does."""
        with self._lock:
            jump = values.instant("moment", moment) - self._now
            self._jumped += jump
            self._now += jump


def _span(units: Mapping[str, float]) -> timedelta:
    try:
        span = timedelta(**units)
    except OverflowError:
        span = timedelta.max
    return values.duration("The time to advance", span)


@dataclass(frozen=True)
class FiredTask:
    """A message that beat would have published."""

    id: str
    task_id: str
    actor: str
    name: str | None
    run_key: str | None
    source: Source
    slot: datetime
    sent_at: datetime
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    options: Mapping[str, Any]
    message: Outgoing


class _Recorder:
    """Takes the broker's place."""

    def __init__(self, clock: ManualClock) -> None:
        self.fired: list[FiredTask] = []
        self._clock = clock

    def connect(self) -> None:
        return None

    def close(self) -> None:
        return None

    def publish(
        self, messages: Sequence[Outgoing], deadline: float, around: Any = None
    ) -> Published:
        for message in messages:
            fire, copy, call = message
            with around(message, headers_of(fire, copy)) if around else nullcontext():
                self.fired.append(
                    FiredTask(
                        fire.id, fire.task_id, fire.actor, fire.name, fire.run_key, fire.source,
                        fire.slot, self._clock.now(), call.args, call.kwargs, call.options, message,
                    )
                )  # fmt: skip
        return Published(list(messages), [], None, {})


class ManualBeat:
    """The real tick, on a scratch store, stepped by hand.

    Until it is closed, every call on `app` uses its store and its clock. With `inline`, each fire
    also runs in this process. `url` names a store to use instead of a scratch one. `patience` is
    how many real seconds a factory gets before its grant is taken to have run out.
    """

    def __init__(
        self,
        app: Celery | None = None,
        *,
        start: datetime | str | None = None,
        inline: bool = False,
        url: str | None = None,
        clock: ManualClock | None = None,
        patience: float = 5,
    ) -> None:
        self.app = app_of(None, app)
        self.clock = clock or ManualClock(start)
        self.inline = inline
        self.patience = patience
        self._folder = None if url else tempfile.TemporaryDirectory(prefix="taskq-")
        self._url = url or f"sqlite:///{self._folder.name if self._folder else ''}/store.sqlite3"
        self._recorder = _Recorder(self.clock)
        self._beat: Beat | None = None
        self._runtime = Runtime(self.app, url=self._url, clock=self.clock).install()
        open_store(self._runtime, self._runtime.database)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @property
    def now(self) -> datetime:
        return self.clock.now()

    def tick(self) -> list[FiredTask]:
        """One tick, with one budget for factories. Declarations are read at the first."""
        return self._tick()[0]

    def _tick(self) -> tuple[list[FiredTask], bool]:
        """Also tells whether anything was claimed or sent, in which case more may be due."""
        beat = self._beat or self._start()
        has_changed = beat.tick_or_raise().has_changed
        while beat.factories.is_busy:
            if not beat.factories.wait(self.patience, for_all=True):
                self.clock.advance(beat.factories.seconds_to_next_expiry())
            has_changed |= beat.fire_factory_results().has_changed
        fired, self._recorder.fired = self._recorder.fired, []
        if self.inline:
            self.run(*fired)
        return [task for task in fired if task.actor != "celery.backend_cleanup"], has_changed

    def advance(self, by: timedelta | float = 0, **units: float) -> list[FiredTask]:
        """Lets time pass with beat running, and gives what fired. `units` are `timedelta`'s."""
        return self.advance_to(self.now + values.duration("The time to advance", by) + _span(units))

    def advance_to(self, moment: datetime | str) -> list[FiredTask]:
        """Stops at each instant on the way at which something is due."""
        end = values.instant("moment", moment)
        if end < self.now:
            raise InvalidInput(
                f"{end} is before the clock's {self.now}. Use clock.set() to go back."
            )
        fired: list[FiredTask] = []
        while True:
            started = self.now
            latest, has_changed = self._tick()
            fired += latest
            if has_changed or self.now != started:
                if self.now <= end or started < end:
                    continue
                return fired  # Slow factories have taken the clock past the end.
            if self.now >= end:
                return fired
            with self._runtime.database.connect() as link:
                upcoming = due.look(link).upcoming
            self.clock.advance(min(upcoming or end, end) - self.now)

    def run(self, *fired: FiredTask) -> None:
        """Runs fires here, as a worker would: a task's exception makes its fire `failed`."""
        for task in fired:
            run_inline(self._runtime, task.message)

    def restart(self) -> None:
        """Stops in order. The next tick is a new beat's, which reads the app anew."""
        if self._beat:
            self._beat.close()
        self._beat = None

    def close(self) -> None:
        self.restart()
        self._runtime.uninstall()
        if self._folder:
            self._folder.cleanup()

    def _start(self) -> Beat:
        self.app.loader.import_default_modules()
        self._runtime = Runtime(self.app, url=self._url, clock=self.clock).install()
        self._beat = Beat(self._runtime, self._runtime.database, self._recorder)
        return self._beat
