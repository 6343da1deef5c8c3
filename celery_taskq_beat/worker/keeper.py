"""A thread in the worker's main process that renews leases and records what others could not."""

import _thread
import atexit
import logging
import os
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

from celery_taskq_beat.errors import StoreUnavailable
from celery_taskq_beat.model import RUN_RENEWAL
from celery_taskq_beat.rules.attempts import Attempt, Outcome
from celery_taskq_beat.rules.lookout import Lookout
from celery_taskq_beat.rules.runs import BLIND, UNRECORDED
from celery_taskq_beat.values import printable
from celery_taskq_beat.worker.access import StoreBusy
from celery_taskq_beat.worker.execution import Report
from celery_taskq_beat.worker.guard import Guard

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.1
_RETRY_SECONDS = 0.5
_EXIT_SECONDS = 5
_MOST_KEPT = 100_000
_MOST_KEPT_WITHOUT_URL = 1000  # The default file is often on another host, for good.


class Keeper:
    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.lookout = Lookout()
        self._held: dict[str, Attempt] = {}
        self._held_before: set[str] = set()
        limit = _MOST_KEPT if guard.runtime.is_shared else _MOST_KEPT_WITHOUT_URL
        self._reports: deque[tuple[Attempt, Outcome]] = deque(maxlen=limit)
        self._unknown: deque[tuple[Attempt, Outcome]] = deque(maxlen=limit)
        self._recording: Attempt | None = None
        self._renew_at = 0.0
        self._is_catching_up = False
        self._has_look_failed = self._has_met_strangers = False
        self._busy = threading.RLock()

    def hold(self, attempt: Attempt) -> None:
        self._held[attempt.token] = attempt

    def let_go(self, attempt: Attempt) -> None:
        self._held.pop(attempt.token, None)

    @property
    def store_is_silent(self) -> bool:
        """While it is, tasks do not wait for the store: this thread watches for its return."""
        return self.guard.access.is_silent

    def take_over(self, attempt: Attempt, report: Report) -> None:
        """The pool is done with the attempt."""
        self.let_go(attempt)
        if report.store_is_silent:
            self.guard.access.is_silent = True
        if report.verdict == BLIND:
            self.lookout.note_outage(self.guard.runtime.monotonic())
        if report.unrecorded:
            self.report(attempt, report.unrecorded)

    def report(self, attempt: Attempt, outcome: Outcome) -> None:
        self.let_go(attempt)
        self._reports.append((attempt, outcome._replace(finished_at=self.guard.now())))

    def start(self, *, forks: bool) -> None:
        """Under gevent too it is a real thread, which a task that never yields cannot stop."""
        self.guard.access.database.engine  # noqa: B018  A fork must not catch it importing a driver.
        if forks and self.guard.access.database.file:
            release = self._busy.release
            os.register_at_fork(
                before=self._disconnect, after_in_parent=release, after_in_child=release
            )
        atexit.register(self._drain)
        _unpatched(_thread, "start_new_thread")(self._run, ())

    def step(self) -> None:
        """Does the next thing that is due. Raises `StoreUnavailable`."""
        try:
            self._step()
        except StoreBusy:
            raise
        except StoreUnavailable as error:
            if not self._is_catching_up:
                logger.warning("Fires run unguarded for now. %s", printable(error))
            self._is_catching_up = True
            self._held_before, self._renew_at = set(self._held.copy()), 0.0
            self.lookout.note_outage(self.guard.runtime.monotonic())
            raise
        if self._is_catching_up and not self._reports:
            self._is_catching_up = False
            logger.info("The store is back, and the runs since have been recorded.")

    def _step(self) -> None:
        guard, monotonic = self.guard, self.guard.runtime.monotonic
        if self.store_is_silent and not guard.access.probe():
            raise StoreUnavailable(f"The store at {guard.access.database} does not answer.")
        if monotonic() >= self._renew_at:
            self._renew()
        if self.lookout.wants_look(monotonic()):
            self._look()
        if self._reports:
            self._record()

    def _look(self) -> None:
        """A failure here, as on a store that is not migrated yet, holds up only the repeats."""
        monotonic = self.guard.runtime.monotonic
        try:
            caught_up_at = self.guard.last_catching_up()
        except StoreBusy:
            return
        except StoreUnavailable as error:
            if not self._has_look_failed:
                logger.warning("Messages that may be repeats wait. %s", printable(error))
            self._has_look_failed = True
            self.lookout.note_outage(monotonic())
        else:
            self._has_look_failed = False
            self.lookout.note_answer(monotonic(), caught_up_at)

    def _renew(self) -> None:
        # A run that is younger than one round has lease enough, and so costs no statement.
        held = self._held.copy()
        if due := [attempt for token, attempt in held.items() if token in self._held_before]:
            self.guard.renew(due)
        if self._is_catching_up:
            with suppress(StoreUnavailable):  # It must not keep the runs from being recorded.
                self.guard.note_catching_up()
        self._held_before = set(held)
        self._renew_at = self.guard.runtime.monotonic() + RUN_RENEWAL.total_seconds()
        while self._unknown:
            self._reports.append(self._unknown.popleft())

    def _record(self) -> None:
        self._recording = self._reports[0][0]
        attempt, outcome = report = self._reports.popleft()
        try:
            verdict = self.guard.finish(attempt, outcome)
        except StoreUnavailable:
            self._reports.append(report)  # At the back, so that one locked row stops no other.
            raise
        finally:
            self._recording = None
        if verdict == UNRECORDED:
            self._keep_unknown(attempt, outcome)

    def _keep_unknown(self, attempt: Attempt, outcome: Outcome) -> None:
        """A fire can reach a worker before the transaction that writes it commits."""
        assert outcome.finished_at is not None
        if self.guard.now() - outcome.finished_at < 3 * RUN_RENEWAL:
            self._unknown.append((attempt, outcome))
        elif not self._has_met_strangers:
            self._has_met_strangers = True
            logger.warning(
                "Fire %s is not in the store at %s, so it ran unguarded. "
                "Give this worker the taskq_url that beat has.",
                attempt.fire_id,
                self.guard.access.database,
            )

    def _run(self) -> None:
        sleep = _unpatched(time, "sleep")
        while True:
            is_well = False
            try:
                with self._busy:
                    self.step()
                is_well = True
            except StoreUnavailable:
                pass
            except Exception:
                logger.exception("A run could not be recorded.")
            sleep(_RETRY_SECONDS if not is_well else 0 if self._reports else _PAUSE_SECONDS)

    def _drain(self) -> None:
        deadline = time.monotonic() + (_RETRY_SECONDS if self._is_catching_up else _EXIT_SECONDS)
        while (self._reports or self._recording) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _disconnect(self) -> None:
        """SQLite's locks break in a child that inherits a connection."""
        self._busy.acquire()
        self.guard.close()


def _unpatched(module: Any, name: str) -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original(module.__name__, name) if monkey else getattr(module, name)
