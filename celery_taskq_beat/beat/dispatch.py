"""Publishes, settles and reports what a beat has claimed."""

import logging
import sys
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

from celery_taskq_beat.beat.claims import Claim
from celery_taskq_beat.publisher import HeldUp, Published
from celery_taskq_beat.publisher.outbox import Outbox
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.threads import in_background

logger = logging.getLogger(__name__)

BATCH = 500
_SMALLEST_BATCH = 10
# After each answer from the store, this thread would wait Python's usual 5 ms for the GIL.
_QUICK_TURNS = 0.0001


class _Delivered(NamedTuple):
    claim: Claim
    published: Published
    seconds: float

    @property
    def stops_the_tick(self) -> bool:
        return not isinstance(self.published.outage, HeldUp | None)


class Dispatcher:
    """In a burst, one batch is published on a thread while the store works on its neighbours."""

    def __init__(self, runtime: Runtime, outbox: Outbox) -> None:
        self.batch_size = BATCH
        self.has_leftovers = False  # fires that this beat claimed and did not get out
        self.done = 0  # fires that have left the outbox
        self._app = runtime.app
        self._outbox = outbox
        # On SQLite, a beat that froze while sending would also hold the one write lock.
        is_serial = runtime.database.file or runtime.clock or runtime.app.conf.task_always_eager
        self._may_overlap = not is_serial
        self._usual_turns = sys.getswitchinterval()
        self._flight: Future[_Delivered] | None = None

    def connect(self) -> None:
        if self._flight is None:
            self._outbox.sender.connect()

    def send(self, claim: Claim, *, more_follows: bool = False) -> None:
        if not claim.messages:
            self._outbox.reporter.emit(claim.report)
            return
        earlier = self._landed()
        if earlier and earlier.stops_the_tick:
            self._outbox.reporter.emit(claim.report)  # Its fires join the leftovers.
        elif earlier or (more_follows and self._may_overlap):
            sys.setswitchinterval(_QUICK_TURNS)
            self._flight = in_background(self._app, "sender", self._deliver, claim)
        else:
            self._conclude(self._deliver(claim))
        if earlier:
            self._conclude(earlier)

    def finish(self) -> None:
        """Sees the batch in hand through."""
        if earlier := self._landed():
            self._conclude(earlier)

    def recover(self) -> None:
        """After a tick has failed. Its claim may have committed unseen."""
        self.has_leftovers = True
        with suppress(Exception):  # The tick's own error is the one to report.
            self.finish()

    def _landed(self) -> _Delivered | None:
        flight, self._flight = self._flight, None
        if flight is None:
            return None
        sys.setswitchinterval(self._usual_turns)
        return flight.result()

    def _deliver(self, claim: Claim) -> _Delivered:
        started = time.monotonic()
        published = self._outbox.deliver(claim.messages, claim.leased_at, claim.report)
        return _Delivered(claim, published, time.monotonic() - started)

    def _conclude(self, delivered: _Delivered) -> None:
        claim, published, seconds = delivered
        done = len(published.sent) + len(published.refused) + len(published.suppressed)
        self.done += done
        if done:
            # A slow transport gets batches that take about a second, well inside their lease.
            size = int(done / seconds) if seconds > 1 else 2 * self.batch_size
            self.batch_size = min(BATCH, max(_SMALLEST_BATCH, size))
        try:
            self._outbox.settle(published)
        finally:
            self._outbox.reporter.emit(claim.report)
        if published.outage is None:
            self.has_leftovers |= done < len(claim.messages)
        elif delivered.stops_the_tick:
            raise published.outage
        else:  # It waits out its lease, so as not to slow every tick.
            logger.error("A fire will be sent later. %s", published.outage)
