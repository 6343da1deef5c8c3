"""A thread in the worker's main process that does all of its store work, in batches."""

import _thread
import logging
import os
import sys
import time
from _queue import Empty, SimpleQueue  # These block a real thread, under gevent too.
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from celery_taskq_beat.errors import StoreError
from celery_taskq_beat.model import RUN_LEASE, RUN_RENEWAL
from celery_taskq_beat.model.values import printable
from celery_taskq_beat.rules.attempts import Attempt, Entry, Outcome
from celery_taskq_beat.rules.starting import UNANSWERED, UNRECORDED, Verdict
from celery_taskq_beat.worker.guard import Guard
from celery_taskq_beat.worker.presence import Presence

logger = logging.getLogger(__name__)

LINGER_SECONDS = 0.01  # how long an entry that is in no hurry waits for company
_PAUSE_SECONDS = 0.1
_PROBE_SECONDS = 0.3
_LAST_WAIT_SECONDS = 15
_LARGEST_BATCH = 100
_UNUSED = Outcome("unused")


@dataclass(slots=True, eq=False)
class Ticket:
    """An entry on its way to the store. `answer` is called on the keeper's thread."""

    entry: Entry
    answer: Callable[[Verdict], object] | None = None
    # A granted claim that is not used within this many seconds of the asking is given back.
    patience: float = RUN_LEASE.total_seconds() / 3
    is_report: bool = False  # an outcome that is kept until the store takes it
    asked_at: float = 0.0
    retry_at: float = 0.0
    failures: int = 0


class Keeper:
    def __init__(self, guard: Guard, batch: int = 1) -> None:
        self.guard = guard
        self.is_down = False
        self.failed_at = float("-inf")
        self._batch = batch
        self._monotonic = guard.runtime.monotonic
        self.presence = Presence(guard.name, self._monotonic)
        self._queue: deque[Ticket] = deque()
        self._later: list[Ticket] = []
        self._unused: dict[Ticket, Attempt] = {}
        self._held: dict[str, tuple[Attempt, float]] = {}
        self._bell: SimpleQueue[bool] = SimpleQueue()
        self._busy = _unpatched(_thread, "allocate_lock")()
        self._renew_at = 0.0
        self._has_met_strangers = False

    def submit(self, ticket: Ticket, *, is_urgent: bool = True) -> Ticket:
        ticket.asked_at = self._monotonic()
        if self.is_down and not ticket.is_report:
            self._answer(ticket, UNANSWERED)
            return ticket
        self._queue.append(ticket)
        waiting = len(self._queue)
        if is_urgent or waiting in (1, self._batch):
            self._bell.put(is_urgent or waiting == self._batch)
        return ticket

    def use(self, ticket: Ticket) -> bool:
        """Takes up a granted claim, unless it is stale: then the task must claim again."""
        if self._monotonic() - ticket.asked_at > RUN_LEASE.total_seconds() / 3:
            return False  # The process was frozen, and the lease may have gone to another.
        attempt = self._unused.pop(ticket, None)
        if attempt:
            self._held[attempt.token] = attempt, ticket.asked_at
        return attempt is not None

    def report(
        self, attempt: Attempt, outcome: Outcome, then: Callable[[Verdict], object] | None = None
    ) -> None:
        self.submit(Ticket(Entry(attempt, outcome), then, is_report=True), is_urgent=False)

    def flush(self) -> None:
        """Waits, briefly, until all that the store would take is recorded."""
        deadline = time.monotonic() + 5
        for ticket in tuple(self._unused):
            ticket.patience = -1
        while not self.is_down and time.monotonic() < deadline:
            is_pending = any(ticket.patience < 0 for ticket in tuple(self._unused))
            is_pending |= self.presence.has_news
            if not (is_pending or self._queue or self._busy.locked()):
                return
            self._bell.put(True)
            time.sleep(0.002)

    def outwait_outage(self) -> None:
        """At the worker's end. A claim that is not given back would read as a run cut off."""
        deadline = time.monotonic() + _LAST_WAIT_SECONDS
        while time.monotonic() < deadline:
            self.flush()
            owed = [each for each in tuple(self._later) if self.is_down or each.failures]
            if not (owed or self._queue):
                return
            for ticket in owed:
                ticket.retry_at = 0
            time.sleep(_PROBE_SECONDS)

    def start(self, *, forks: bool) -> None:
        """Under gevent too it is a real thread, which a task that never yields cannot stop."""
        if self.guard.runtime.settings.guard:
            self.guard.database.engine  # noqa: B018  A fork must not catch it importing a driver.
        if forks and self.guard.database.file:
            release = self._busy.release
            os.register_at_fork(
                before=self._disconnect, after_in_parent=release, after_in_child=release
            )
        _unpatched(_thread, "start_new_thread")(self._run, ())

    def step(self) -> None:
        """Does all that is due."""
        now = self._monotonic()
        try:
            if self.is_down:
                self._turn_away_claims()
                list(self.guard.settle([]))
                self.is_down, self._renew_at = False, 0.0
                logger.warning("The store is back, and fires start again.")
            self._give_back_stale_claims(now)
            if self._later:
                self._queue.extendleft(each for each in self._later if each.retry_at <= now)
                self._later = [each for each in self._later if each.retry_at > now]
            if now >= self._renew_at:
                self._renew(now)
            if self.presence.is_due:
                with suppress(StoreError):  # Claims find out for themselves.
                    self.guard.report(self.presence)
            if count := min(len(self._queue), _LARGEST_BATCH):
                self._settle([self._queue.popleft() for _ in range(count)], now)
        except StoreError as error:
            if not self.is_down:
                logger.warning("Fires wait until the store answers. %s", printable(error))
            self.is_down, self.failed_at = True, self._monotonic()
            self._turn_away_claims()

    def _settle(self, tickets: list[Ticket], now: float) -> None:
        # Outcomes go first, since a claim may be waiting for one.
        tickets.sort(key=lambda ticket: not ticket.is_report)
        unanswered = {id(self._dated(ticket, now)): ticket for ticket in tickets}
        try:
            for entry, verdict in self.guard.settle([ticket.entry for ticket in tickets]):
                self._answer(unanswered.pop(id(entry)), verdict)
        except StoreError:
            self._set_aside(list(unanswered.values()))
            raise
        except Exception:
            if len(unanswered) > 1:  # A fault of our own stops only the fire that meets it.
                self._settle_each(list(unanswered.values()), now)
            else:
                logger.exception("A fire could not be claimed or recorded.")
                self._set_aside(list(unanswered.values()))

    def _settle_each(self, tickets: list[Ticket], now: float) -> None:
        try:
            while tickets:
                self._settle([tickets.pop()], now)
        finally:
            self._queue.extendleft(tickets)

    def _dated(self, ticket: Ticket, now: float) -> Entry:
        """An outcome that has had to wait says when it came about."""
        attempt, outcome = ticket.entry
        if outcome and not outcome.finished_at and now - ticket.asked_at > 1:
            at = self.guard.now() - timedelta(seconds=now - ticket.asked_at)
            ticket.entry = Entry(attempt, outcome._replace(finished_at=at))
        return ticket.entry

    def _answer(self, ticket: Ticket, verdict: Verdict) -> None:
        attempt, outcome = ticket.entry
        if outcome is None and verdict.action == "run":
            self._unused[ticket] = verdict.aside or attempt
        elif outcome:
            self._held.pop(attempt.token, None)
            if verdict == UNRECORDED and self.guard.runtime.settings.guard:
                self._keep_unknown(ticket)
        answer, ticket.answer = ticket.answer, None
        if answer:
            answer(verdict)

    def _set_aside(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            if not ticket.is_report:
                self._answer(ticket, UNANSWERED)
                if ticket.entry.outcome:
                    continue
                # The claim may have landed all the same.
                ticket.entry, ticket.is_report = Entry(ticket.entry.attempt, _UNUSED), True
            # One that fails again rests, so that a locked row does not hold up the others.
            ticket.retry_at = self._monotonic() + min(2 * ticket.failures, 10)
            ticket.failures += 1
            self._later.append(ticket)

    def _turn_away_claims(self) -> None:
        while self._queue:
            ticket = self._queue.popleft()
            if ticket.is_report:
                self._later.append(ticket)
            else:
                self._answer(ticket, UNANSWERED)

    def _give_back_stale_claims(self, now: float) -> None:
        for ticket in tuple(self._unused):
            if now - ticket.asked_at > ticket.patience and (
                attempt := self._unused.pop(ticket, None)
            ):
                self._queue.appendleft(Ticket(Entry(attempt, _UNUSED), None, 0, True, now))

    def _renew(self, now: float) -> None:
        # A run that is younger than one round has lease enough, and so costs no statement.
        period = RUN_RENEWAL.total_seconds()
        self._renew_at = now + period
        held = self._held.copy().values()
        if due := [attempt for attempt, since in held if now - since >= period]:
            self.guard.renew(due)

    def _keep_unknown(self, ticket: Ticket) -> None:
        """A fire can reach a worker before the transaction that writes it commits."""
        now, period = self._monotonic(), RUN_RENEWAL.total_seconds()
        if now - ticket.asked_at < 3 * period and len(self._later) < 1000:
            ticket.retry_at, ticket.is_report = now + period, True
            self._later.append(ticket)
        elif not self._has_met_strangers:
            self._has_met_strangers = True
            logger.warning(
                "Fire %s is not in the store at %s, so it ran unguarded. "
                "Give this worker the taskq_url that beat has.",
                ticket.entry.attempt.fire_id,
                self.guard.database,
            )

    def _run(self) -> None:
        sleep, bell = _unpatched(time, "sleep"), self._bell
        while True:
            with suppress(Empty):
                is_urgent = bell.get(timeout=0 if self._queue and bell.empty() else _PAUSE_SECONDS)
                if not is_urgent and len(self._queue) < self._batch:
                    bell.get(timeout=LINGER_SECONDS)
            while not bell.empty():
                bell.get()
            try:
                with self._busy:
                    self.step()
            except Exception:
                logger.exception("Leases could not be renewed.")
                sleep(_PROBE_SECONDS)
            if self.is_down:
                sleep(_PROBE_SECONDS)

    def _disconnect(self) -> None:
        """SQLite's locks break in a child that inherits a connection."""
        self._busy.acquire()
        self.guard.close()


def _unpatched(module: Any, name: str) -> Any:
    if patcher := sys.modules.get("eventlet.patcher"):
        module = patcher.original(module.__name__)
    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched(module.__name__):
        return monkey.get_original(module.__name__, name)
    return getattr(module, name)
