"""Gives a zone other rules, as an update of tzdata does."""

import gc
import struct
import zoneinfo
from functools import _lru_cache_wrapper

# Mexico City kept daylight saving up to tzdata 2022e.
MEXICO_BEFORE, MEXICO_AFTER = "CST6CDT,M4.1.0,M10.5.0", "CST6"


class ZoneRules:
    def __init__(self, folder):
        self._folder = folder
        self._path = zoneinfo.TZPATH
        self._caches = [
            each
            for each in gc.get_objects()
            if type(each) is _lru_cache_wrapper
            and each.__module__.startswith("celery_taskq_beat.")
            and each.__module__.split(".")[1] in ("rules", "timing")
            and each.__name__ != "_names"
        ]

    def set(self, name, posix_rule):
        """Writes a TZif file that has no transitions, so that its footer rules all time."""
        block = b"TZif2" + bytes(15) + struct.pack(">6ilBB", 0, 0, 0, 0, 1, 4, 0, 0, 0) + b"UTC\0"
        file = self._folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(block * 2 + f"\n{posix_rule}\n".encode())
        self._use([str(self._folder), *self._path])

    def close(self):
        self._use(self._path)

    def _use(self, path):
        zoneinfo.reset_tzpath(path)
        zoneinfo.ZoneInfo.clear_cache()
        for cache in self._caches:
            cache.cache_clear()
