"""Tells the store which queues this worker serves, and which fires it holds unstarted.

From this, beat tells a fire that waits in a worker from one that is gone, and guarded workers from
others. The consumer's loop takes stock, and the keeper's thread reports it.
"""

import math
import secrets
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal, NamedTuple

from celery_taskq_beat.rules import healing
from celery_taskq_beat.store import consumers
from celery_taskq_beat.store.engine.database import Database


class _Holdings(NamedTuple):
    queues: tuple[str, ...]
    held: frozenset[str]
    held_long: frozenset[str]  # also at the time before, so that a short wait costs no write
    accounted_at: float
    complete_at: float  # when the worker was last known to have read all that it was given


@dataclass
class _BrokerSession:
    started_at: float
    stock: _Holdings
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    noted: frozenset[str] = frozenset()
    ending: Literal["left", "cut off"] | None = None
    ended_at: float | None = None


class ConsumerReports:
    def __init__(self, name: str, monotonic: Callable[[], float]) -> None:
        self._name = name
        self._monotonic = monotonic
        self._connections: deque[_BrokerSession] = deque(maxlen=100)
        self._due_at = -math.inf
        self.has_news = False

    @property
    def is_due(self) -> bool:
        return self.has_news or (bool(self._connections) and self._monotonic() >= self._due_at)

    def connect(self, queues: Collection[str]) -> None:
        self.disconnect("cut off")
        now, nothing = self._monotonic(), frozenset[str]()
        self._connections.append(
            _BrokerSession(now, _Holdings(tuple(queues), nothing, nothing, now, now))
        )
        self.has_news = True

    def take_stock(
        self, queues: Collection[str], held: Collection[str], *, is_complete: bool = True
    ) -> None:
        """Once a round. It is not complete if more may wait unread in the worker's socket."""
        if connection := self._open():
            before, now = connection.stock, frozenset(held)
            complete_at = self._monotonic() if is_complete else before.complete_at
            connection.stock = _Holdings(
                tuple(queues), now, now & before.held, before.complete_at, complete_at
            )
            self.has_news = True

    def disconnect(self, ending: Literal["left", "cut off"]) -> None:
        if connection := self._open():
            connection.ended_at, connection.ending = self._monotonic(), ending
            self.has_news = True

    def report(self, find_store: Callable[[], Database | None]) -> None:
        """Raises `StoreError`, and is then soon due again."""
        period = healing.ROUND.total_seconds()
        self.has_news, self._due_at = False, self._monotonic() + period / 5
        if database := find_store():
            for connection in tuple(self._connections):
                if self._report(database, connection).ending:
                    self._connections.remove(connection)
        # Each stock-taking brings news, so this is for a worker whose loop is held up.
        self._due_at = self._monotonic() + 1.1 * period

    def _open(self) -> _BrokerSession | None:
        return next((each for each in tuple(self._connections) if not each.ending), None)

    def _report(self, database: Database, connection: _BrokerSession) -> healing.Consumer:
        stock, ending, noted = connection.stock, connection.ending, connection.noted
        with database.connect() as link:
            held, let_go = stock.held_long - noted, noted - stock.held
            done = consumers.note_held(link, connection.id, held, let_go)
            connection.noted = (noted | (held & done)) - (let_go & done)
            now, asked_at = link.now(), self._monotonic()
            times = (connection.started_at, connection.ended_at or asked_at, stock.accounted_at)
            started_at, seen_at, accounted_at = (
                now - timedelta(seconds=asked_at - time) for time in times
            )
            consumer = healing.Consumer(
                connection.id, self._name, stock.queues, started_at, seen_at, accounted_at, ending
            )
            consumers.report(link, consumer)
        return consumer
