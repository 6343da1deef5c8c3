"""Publishes, settles and reports what a beat has claimed."""

import logging
import time
from collections import deque
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import NamedTuple

from celery_taskq_beat.beat.claims import Claim
from celery_taskq_beat.publisher import PartialOutage, Published
from celery_taskq_beat.publisher.outbox import Outbox
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.threads import in_background

logger = logging.getLogger(__name__)

BATCH = 1000
_SMALLEST_BATCH = 10
# In a burst, sending comes first, and a batch waits this many seconds from its claim to be settled.
_SETTLE_AFTER = 1.0


class _PublishedBatch(NamedTuple):
    claim: Claim
    published: Published
    seconds: float


class Dispatcher:
    """In a burst, a thread publishes each batch while the tick claims the next."""

    def __init__(self, runtime: Runtime, outbox: Outbox) -> None:
        self.batch_size = BATCH
        self.has_leftovers = False  # fires that this beat claimed and did not get out
        self.sent_count = 0  # fires that have left the outbox, refused and suppressed ones too
        self._app = runtime.app
        self._outbox = outbox
        # On SQLite, a beat that froze while sending would also hold the one write lock.
        is_serial = runtime.database.file or runtime.is_manual or runtime.app.conf.task_always_eager
        self.may_use_threads = not is_serial
        self._publishing: Future[_PublishedBatch] | None = None
        self._unsettled: deque[_PublishedBatch] = deque()

    def connect(self) -> None:
        if self._publishing is None:
            self._outbox.sender.connect()

    def send(self, claim: Claim, *, more_follows: bool = False) -> None:
        if not claim.messages:
            self._outbox.reporter.emit(claim.activity)
            self._settle(older_than=_SETTLE_AFTER)
            return
        try:
            was_sending = self._wait_for_sender()
        except Exception:
            self._outbox.reporter.emit(claim.activity)  # Its fires join the leftovers.
            raise
        if was_sending or (more_follows and self.may_use_threads):
            self._publishing = in_background(self._app, "sender", self._publish, claim)
            self._settle(older_than=_SETTLE_AFTER)
        else:
            try:
                self._take_in(self._publish(claim))
            finally:
                self._settle()

    def finish(self) -> None:
        """Waits for the batch that is being published, and settles all."""
        try:
            self._wait_for_sender()
        finally:
            self._settle()

    def recover(self) -> None:
        """Cleans up after a failed tick, whose claim may have committed although it raised."""
        self.has_leftovers = True
        with suppress(Exception):  # The tick's own error is the one to report.
            self.finish()

    def _wait_for_sender(self) -> bool:
        """Tells whether a batch was being published."""
        publishing, self._publishing = self._publishing, None
        if publishing is None:
            return False
        try:
            # A broker that hangs must not make the leases of sent batches run out.
            if self._unsettled and wait([publishing], _SETTLE_AFTER).not_done:
                self._settle()
        finally:
            self._take_in(publishing.result())
        return True

    def _publish(self, claim: Claim) -> _PublishedBatch:
        started = time.monotonic()
        published = self._outbox.deliver(claim.messages, claim.leased_at, claim.activity)
        return _PublishedBatch(claim, published, time.monotonic() - started)

    def _take_in(self, batch: _PublishedBatch) -> None:
        """Counts a batch and keeps it for settling. Raises the outage that it met."""
        claim, published, seconds = batch
        self._unsettled.append(batch)
        done = len(published.sent) + len(published.refused) + len(published.suppressed)
        self.sent_count += done
        if done:
            # A slow transport gets batches that take about a second, well inside their lease.
            size = int(done / seconds) if seconds > 1 else 2 * self.batch_size
            self.batch_size = min(BATCH, max(_SMALLEST_BATCH, size))
        if published.outage is None:
            self.has_leftovers |= done < len(claim.messages)
        elif isinstance(published.outage, PartialOutage):
            # It is tried again when its lease ends. Trying at once would slow every tick.
            logger.error("A fire will be sent later. %s", published.outage)
        else:
            raise published.outage

    def _settle(self, older_than: float = 0) -> None:
        batches, limit = [], time.monotonic() - older_than
        while self._unsettled and self._unsettled[0].claim.leased_at <= limit:
            batches.append(self._unsettled.popleft())
        try:
            if batches:
                self._outbox.settle(*(batch.published for batch in batches))
        finally:
            for batch in batches:
                self._outbox.reporter.emit(batch.claim.activity)
