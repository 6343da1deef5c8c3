"""What beats have sent, read straight from the broker, with no worker.

project.write(STAMPED + source, **broker.settings)
inbox = Inbox(broker)
[sent] = inbox.wait_for(1, name="digest")       # .name, .slot, .task_id, .copy, .at, .pid
"""

from collections import defaultdict
from datetime import datetime
from typing import NamedTuple

from celery_taskq_beat.model import headers
from tests.support.waiting import wait_until

# Source for a project, which makes each message say when and by which process it was made.
STAMPED = """
import os, time
from celery.signals import before_task_publish

@before_task_publish.connect
def stamp(headers, **_):
    headers.update(test_at=time.time(), test_pid=os.getpid())
"""


class Sent(NamedTuple):
    name: str  # the schedule's, or the one-off's run key
    slot: float
    task_id: str
    copy: int
    at: float | None
    pid: int | None


class Inbox:
    def __init__(self, broker):
        self._broker = broker
        self._seen = []

    def read(self, where=lambda _: True, **fields):
        """Every message so far whose fields match, oldest first."""
        self._seen += [_sent(message.headers) for message in self._broker.drain()]
        return [
            sent
            for sent in self._seen
            if where(sent) and all(getattr(sent, name) == value for name, value in fields.items())
        ]

    def wait_for(self, count, where=lambda _: True, *, timeout=60, **fields):
        """Waits for messages of `count` different slots."""

        def enough():
            found = self.read(where, **fields)
            return found if len(task_ids_by_slot(found)) >= count else None

        return wait_until(enough, f"{count} messages {fields}", timeout=timeout, interval=0.2)


def task_ids_by_slot(messages):
    ids = defaultdict(set)
    for sent in messages:
        ids[sent.name, sent.slot].add(sent.task_id)
    return ids


def assert_one_task_id_a_slot(messages):
    assert {slot: ids for slot, ids in task_ids_by_slot(messages).items() if len(ids) > 1} == {}


def missing_seconds(messages):
    """The gaps in the slots of a schedule that is due every second."""
    slots = {int(sent.slot) for sent in messages}
    return set(range(min(slots), max(slots))) - slots


def _sent(given):
    return Sent(
        given.get(headers.NAME, given.get(headers.RUN_KEY)),
        datetime.fromisoformat(given[headers.SLOT]).timestamp(),
        given["id"],
        given[headers.COPY],
        given.get("test_at"),
        given.get("test_pid"),
    )
