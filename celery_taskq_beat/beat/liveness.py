"""A file that each beat touches as it ticks, so that its host can ask without the store."""

import os
import tempfile
import time
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

from celery import Celery


def _prefix(app: Celery) -> str:
    return f"taskq-beat-{blake2b(str(app.main).encode(), digest_size=6).hexdigest()}-"


class Pulse:
    def __init__(self, app: Celery) -> None:
        self._prefix = _prefix(app)
        self._path: str | None = None

    def touch(self) -> None:
        with suppress(OSError):  # A full or read-only disk must not stop the schedules.
            if self._path is None or not os.path.exists(self._path):
                descriptor, self._path = tempfile.mkstemp(prefix=self._prefix)
                os.close(descriptor)
            os.utime(self._path)

    def stop(self) -> None:
        if self._path:
            Path(self._path).unlink(missing_ok=True)


def seconds_since_tick(app: Celery) -> float | None:
    """Since the latest tick of any of the app's beats on this host; `None` if there is none."""
    ages = []
    for path in Path(tempfile.gettempdir()).glob(f"{_prefix(app)}*"):
        with suppress(FileNotFoundError):
            ages.append(max(0.0, time.time() - path.stat().st_mtime))
    return min(ages, default=None)
