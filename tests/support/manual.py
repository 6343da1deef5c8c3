"""Small tools for tests that step a manual beat."""

import threading
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, datetime

from sqlalchemy import event

from celery_taskq_beat.publisher import BrokerUnavailable, Published
from celery_taskq_beat.publisher.outbox import Sender
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import tables

START = datetime(2027, 3, 1, tzinfo=UTC)


def at(time, day=1):
    """An instant in the first days of the tests' month, from `"HH:MM"` or `"HH:MM:SS"`."""
    return datetime.fromisoformat(f"2027-03-{day:02}T{time}+00:00")


def slots(fired):
    return [f"{task.slot:%H:%M}" for task in fired]


def names(fired):
    return [task.name for task in fired]


def events(caplog, name):
    return [record for record in caplog.records if getattr(record, "event", None) == name]


def run_sql(app, statement):
    with Runtime.of(app).database.connect() as link:
        result = link.execute(statement)
        return result.all() if result.returns_rows else None


def change_fire(fired, **values):
    """Rewrites the fire's row in the current app's store, as a worker would."""
    run_sql(None, tables.fires.update().where(tables.fires.c.id == fired.id).values(values))


@contextmanager
def statements(app, before=None):
    """Collects each statement and its parameters. `before(statement)` runs ahead of each."""
    seen = []

    def note(_connection, _cursor, statement, parameters, _context, _many):
        seen.append((statement, parameters))
        if before:
            before(statement)

    engine = Runtime.of(app).database.engine
    event.listen(engine, "before_cursor_execute", note)
    try:
        yield seen
    finally:
        event.remove(engine, "before_cursor_execute", note)


@contextmanager
def before_the_claim(app, action):
    """Runs `action` once: after the next tick has planned, and before its claim begins."""
    pending = [action]
    begin = Runtime.of(app).database.dialect.begin()
    with statements(app, lambda statement: statement == begin and pending and pending.pop()()):
        yield
    assert not pending


class SteeredBroker(Sender):
    """`answer(messages)` may stand in for the taking of a batch."""

    def __init__(self):
        self.sent, self.is_down, self.answer = [], False, None

    def connect(self):
        if self.is_down:
            raise BrokerUnavailable("The broker is down.")

    def publish(self, messages, deadline, around=None):
        published = self.answer(messages) if self.answer else None
        published = published or Published(list(messages), [], None, {})
        self.sent += published.sent
        return published

    def close(self):
        self.is_down = True

    @property
    def copies(self):
        return [(message.fire.task_id, message.copy) for message in self.sent]


class Factories:
    """`path = factories.add(function)` makes any function importable, and counts its calls."""

    def __init__(self):
        self.calls = Counter()
        self.released = threading.Event()

    def add(self, function, name=None):
        name = name or function.__name__

        def counted(slot):
            self.calls[name] += 1
            return function(slot)

        setattr(self, name, counted)
        return f"{__name__}:factories.{name}"

    def hang(self, _slot):
        self.released.wait(60)
        return {}


factories = Factories()
