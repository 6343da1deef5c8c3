"""A Redis of one queue, which can forget, be purged, and serve a worker without the guard."""

from itertools import count

from celery_taskq_beat.rules.healing import Survey, Whereabouts
from tests.simulation.steps import WORKERS

QUEUE = "celery"


class Broker:
    """It is also what beats survey."""

    def __init__(self):
        self.queue = []
        self.delivered = []  # what workers have prefetched, be they alive or dead
        self.has_stranger = False
        self._receipts = []
        self._numbers = count()

    def push(self, message):
        receipt = f"receipt:{next(self._numbers)}"
        self._receipts.append((receipt, message))
        self.queue.append(message)
        return Whereabouts(QUEUE, receipt)

    def forget(self, pushes=None):
        """Everything, or that many of the latest pushes. Gives the messages that are gone."""
        if pushes is None:
            gone = self.queue + self.delivered
            self.queue, self.delivered, self._receipts = [], [], []
            return gone
        latest = [message for _, message in self._receipts[-pushes:]]
        del self._receipts[-pushes:]
        gone = [message for message in self.queue if message in latest]
        self.queue = [message for message in self.queue if message not in latest]
        return gone

    def survey(self, queues, guarded_workers):
        answers = [("stranger", [QUEUE])] * self.has_stranger
        empty = frozenset() if self.queue else frozenset(queues)
        return Survey(empty, listeners=WORKERS + self.has_stranger, answers=answers)

    def forgotten(self, receipts):
        return set(receipts) - {receipt for receipt, _ in self._receipts}

    def taken(self):
        return {(message.fire.id, message.copy) for message in self.delivered}

    def close(self):
        pass
