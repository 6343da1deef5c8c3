"""Closes connections that nobody uses, so that a worker's many processes do not each keep one."""

import threading
import time
from collections.abc import Callable

IDLE_SECONDS = 5


class IdleCloser:
    def __init__(self, close: Callable[[], None]) -> None:
        self._close = close
        self._used_at = 0.0
        self._watcher: threading.Thread | None = None

    def note_use(self) -> None:
        self._used_at = time.monotonic()
        if not (self._watcher and self._watcher.is_alive()):  # A fork ends it too.
            self._watcher = threading.Thread(target=self._watch, name="taskq-idle", daemon=True)
            self._watcher.start()

    def _watch(self) -> None:
        while (left := self._used_at + IDLE_SECONDS - time.monotonic()) > 0:
            time.sleep(left)
        self._watcher = None
        self._close()
