"""Strikes a step at one of its statements or publishes.

Everything runs in one thread. While a step is held at a point, others take whole steps, so its
open transaction keeps its locks against them.
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

from sqlalchemy import Engine, event
from sqlalchemy.exc import OperationalError

from celery_taskq_beat.model.headers import headers_of
from celery_taskq_beat.publisher import BrokerUnavailable, Published


class Crash(BaseException):
    """The process is gone. No handler of the product's may catch this."""


class Blocked(BaseException):
    """A worker met a lock. It would wait, so its step is left for later."""


@dataclass
class _Turn:
    process: tuple
    fault: object
    passes: Counter = field(default_factory=Counter)
    has_crashed: bool = False
    is_cut_off: bool = False  # from the store, for the rest of the step


class Faults:
    """The points come in pairs, before and after: `statement` and `answer`, `commit` and
    `committed`, `publish` and `published`. At `connect` and `begin` it holds no lock.
    """

    def __init__(self):
        self.take_step = None
        self.struck = Counter()
        self._turns = []
        self._listeners = {
            "engine_connect": self._on_connect,
            "before_cursor_execute": self._on_statement,
            "after_cursor_execute": self._on_answer,
            "commit": self._on_commit,
            "handle_error": self._on_database_error,
        }

    def __enter__(self):
        for name, listener in self._listeners.items():
            event.listen(Engine, name, listener)
        return self

    def __exit__(self, *_):
        for name, listener in self._listeners.items():
            event.remove(Engine, name, listener)

    def is_busy(self, process):
        return any(turn.process == process for turn in self._turns)

    @contextmanager
    def turn(self, process, fault=None):
        self._turns.append(_Turn(process, fault))
        try:
            yield
        finally:
            self._turns.pop()

    def pass_point(self, point, error):
        if not self._turns:
            return
        turn = self._turns[-1]
        if turn.has_crashed:  # A `finally` block gets nothing done either.
            raise Crash
        if turn.is_cut_off and not point.startswith("publish"):
            raise error
        nth = turn.passes[point]
        turn.passes[point] += 1
        if turn.fault is None or (point, nth) != turn.fault[:2]:
            return
        effect = turn.fault.effect
        self.struck[point, effect if isinstance(effect, str) else "others"] += 1
        turn.is_cut_off = effect == "outage"
        if effect in ("error", "outage"):
            raise error
        if effect == "crash":
            turn.has_crashed = True
            raise Crash
        for step in effect:
            self.take_step(step)

    def _pass(self, point, clean_up=lambda: None):
        try:
            self.pass_point(point, OperationalError(None, None, OSError("injected")))
        except BaseException:
            clean_up()
            raise

    def _on_connect(self, connection):
        self._pass("connect", connection.close)

    def _on_statement(self, _connection, _cursor, statement, *_):
        if statement.startswith(("BEGIN", "START TRANSACTION")):
            self._pass("begin")
        self._pass("statement")

    def _on_answer(self, _connection, cursor, *_):
        self._pass("answer", cursor.close)

    def _on_commit(self, connection):
        driver = connection.connection.dbapi_connection
        self._pass("commit", driver.rollback)
        driver.commit()
        self._pass("committed")

    def _on_database_error(self, context):
        if self._turns and self._turns[-1].process[0] == "worker":
            self.struck["lock", "worker"] += 1
            raise Blocked from context.original_exception


class Sender:
    """Hands each message to `deliver`, however late: a beat may freeze after any check."""

    def __init__(self, faults, deliver):
        self._faults = faults
        self._deliver = deliver

    def connect(self):
        pass

    def close(self):
        pass

    def publish(self, messages, deadline, around=None):
        confirmed, places, outage = [], {}, BrokerUnavailable("injected")
        try:
            for message in messages:
                self._faults.pass_point("publish", outage)
                headers = headers_of(message.fire, message.copy)
                places[message.fire.id] = self._deliver(message, headers)
                self._faults.pass_point("published", outage)
                confirmed.append(message)
        except BrokerUnavailable:
            return Published(confirmed, [], outage, {}, places=places)
        return Published(confirmed, [], None, {}, places=places)
