"""Claims fires and records their ends right on Celery's event loop, while they come thick and fast.

A process of the pool stands idle during each claim, and handing the claim to another thread costs
more than PostgreSQL takes to grant it. So the loop sends the one statement that serves most fires,
and goes on with its work until the answer is there. All else is left to the keeper.
"""

import logging
import time
from contextlib import ExitStack
from typing import Any

from celery_taskq_beat.rules.starting import RUN
from celery_taskq_beat.store import runs
from celery_taskq_beat.worker.guard import TIMEOUT_SECONDS
from celery_taskq_beat.worker.keeper import Keeper, Ticket

logger = logging.getLogger(__name__)

_BUSY_SECONDS = 0.05  # Two claims within this time are worth a second connection.
_IDLE_SECONDS = 2  # Then it is closed, before a firewall or the server can drop it.
_LARGEST_BATCH = 16


class FastPath:
    """Between `start` and `stop`, it is used on the event loop only."""

    def __init__(self, hub: Any, keeper: Keeper) -> None:
        self._hub, self._keeper = hub, keeper
        self._statement = keeper.guard.nonblocking_batch()
        self._waiting: list[Ticket] = []
        self._sent: list[Ticket] = []
        self._fd: int | None = None  # while the hub watches it
        self._used_at = self._connect_at = float("-inf")
        self._timer: Any = None

    def start(self) -> None:
        if self._statement:
            self._hub.on_tick.add(self._send)
            self._timer = self._hub.call_repeatedly(0.5, self._close_if_silent)

    def stop(self) -> None:
        """The loop has ended, so the answer that is on its way is awaited here."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
            self._hub.on_tick.discard(self._send)
            while self._sent and time.monotonic() < self._used_at + TIMEOUT_SECONDS:
                time.sleep(0.002)
                self._receive()
            self._close(is_outage=bool(self._sent))

    def submit(self, ticket: Ticket) -> None:
        if self._timer and not self._keeper.is_down and runs.fits_batch(ticket.submission):
            if self._statement and self._statement.is_connected:
                self._waiting.append(ticket)
                return
            if not ticket.is_report:
                self._connect_if_busy()
        self._keeper.submit(ticket)

    def _connect_if_busy(self) -> None:
        now = time.monotonic()
        if self._statement and now - self._used_at < _BUSY_SECONDS and now > self._connect_at:
            self._connect_at = now + _IDLE_SECONDS
            self._keeper.soon = self._statement.connect
        self._used_at = now

    def _send(self) -> None:
        """Just before the loop waits, so that one statement carries all that this turn brought."""
        if self._sent or not self._waiting or not self._statement:
            return
        self._sent, self._waiting = self._waiting[:_LARGEST_BATCH], self._waiting[_LARGEST_BATCH:]
        self._used_at = time.monotonic()
        try:
            if self._fd is None:
                self._fd = self._statement.fileno()
                self._hub.add_reader(self._fd, self._receive)
            submissions = [ticket.submission for ticket in self._sent]
            self._statement.send(runs.batch_values(submissions, self._keeper.guard.name))
        except Exception as error:
            self._fail(error)

    def _receive(self) -> None:
        if not (self._sent and self._statement):  # The server is hanging up.
            self._close()
            return
        try:
            done = self._statement.receive()
        except Exception as error:
            self._fail(error)
            return
        if done is None:
            return
        sent, self._sent = self._sent, []
        with ExitStack() as answers:  # Each gets its answer, even if acting on one raises.
            for ticket in reversed(sent):
                if ticket.submission.attempt.token in done:
                    answers.callback(self._keeper.answer, ticket, RUN)
                else:
                    answers.callback(self._keeper.submit, ticket)

    def _fail(self, error: Exception) -> None:
        """The keeper repeats the work, which is safe, and reports the fault if it lasts."""
        logger.debug("A batch of claims goes the slow way: %s", type(error).__name__)
        self._close()

    def _close_if_silent(self) -> None:
        limit = TIMEOUT_SECONDS if self._sent else _IDLE_SECONDS
        if time.monotonic() > self._used_at + limit:
            if self._sent:  # The loop itself may have been held up.
                self._receive()
            self._close(is_outage=bool(self._sent))

    def _close(self, *, is_outage: bool = False) -> None:
        if self._fd is not None:
            self._hub.remove(self._fd)
        if self._statement:
            self._statement.close()
        for ticket in self._sent:
            ticket.was_sent = True
        tickets, self._sent, self._waiting, self._fd = self._sent + self._waiting, [], [], None
        if is_outage:
            self._keeper.note_outage(f"It gave no answer within {TIMEOUT_SECONDS} s.")
        for ticket in tickets:
            self._keeper.submit(ticket)
