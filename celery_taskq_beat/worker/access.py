"""A worker's way to the store. It tells a store that is busy from one that is out of reach."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from celery_taskq_beat.errors import StoreNotReady, StoreUnavailable
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store.database import Database

TIMEOUT_SECONDS = 2
LONGEST_CALL_SECONDS = 6 * TIMEOUT_SECONDS  # twice a ping, a statement and a probe

Result = TypeVar("Result")


class StoreBusy(StoreUnavailable):
    """The store is up, but a lock or a free connection could not be had in time."""


class Access:
    def __init__(self, runtime: Runtime, timeout: float = TIMEOUT_SECONDS) -> None:
        self.database = runtime.database.with_timeout(timeout)
        # The server leaves calls unanswered, so each try costs a wait.
        self.is_silent = False
        self._timeout = timeout
        self._spare = runtime.database.with_timeout(timeout)
        self._probing = threading.Lock()
        self._probed_at = float("-inf")
        self._inode: int | None = None

    def call(self, work: Callable[[Database], Result]) -> Result:
        """Runs `work`, which must be safe to repeat. Raises `StoreBusy` or `StoreUnavailable`."""
        try:
            return self.call_once(work)
        except StoreUnavailable:
            if self.is_silent:
                raise
        return self.call_once(work)  # A lock may be free by now, and a cut connection is replaced.

    def probe(self) -> bool:
        """Whether the server answers a new connection. Callers that waited share one answer."""
        asked_at = time.monotonic()
        with self._probing:
            if self._probed_at < asked_at:
                began = time.monotonic()
                try:
                    with self._spare.connect() as link:
                        link.now()
                    self.is_silent = False
                except StoreUnavailable:
                    self.is_silent = self._took_long(began)
                self._spare.close()
                self._probed_at = time.monotonic()
            return not self.is_silent

    def call_once(self, work: Callable[[Database], Result]) -> Result:
        self._require_file()
        began = time.monotonic()
        try:
            result = work(self.database)
        except StoreNotReady as error:
            raise StoreUnavailable(str(error)) from None
        except StoreUnavailable as error:
            # An error that comes at once is a refusal, such as from a full disk. Locks take time.
            if not self._took_long(began):
                self.is_silent = False
            elif self.database.file or self.probe():
                raise StoreBusy(str(error)) from None
            raise
        self.is_silent = False
        return result

    def _took_long(self, began: float) -> bool:
        return time.monotonic() - began > self._timeout * 0.4

    def _require_file(self) -> None:
        """Connecting would create a missing file, and old connections outlive a replaced one."""
        if file := self.database.file:
            try:
                inode = file.stat().st_ino
            except OSError:
                raise StoreUnavailable(f"There is no store at {file}.") from None
            if self._inode not in (None, inode):
                self.database.close()
            self._inode = inode
