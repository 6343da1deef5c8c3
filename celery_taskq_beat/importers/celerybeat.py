"""Reads last runs from stock beat's state file.

The file holds a pickle, and loading one calls whatever it names. Here every name stands for an
inert record of its arguments, from which the few values that matter are built afterwards.
"""

import dbm
import io
import pickle
import shutil
import tempfile
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from pathlib import Path
from typing import Any, Self
from zoneinfo import ZoneInfo

from celery import Celery

from celery_taskq_beat.errors import InvalidInput, quoted
from celery_taskq_beat.importers.records import PeerContents, PeerEntry, require_size
from celery_taskq_beat.model import values

_SUFFIXES = (".db", ".dat", ".dir", ".bak", ".pag")


class _Inert:
    named = ""
    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any, **_keywords: Any) -> Self:
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __call__(self, *arguments: Any) -> "_Inert":
        """A pickled method, such as the one that makes a `ZoneInfo`, is called in turn."""
        owner = getattr(self.arguments[0], "named", "") if self.arguments else ""
        return _inert_type(owner)(*arguments)

    def _ignore(self, *_given: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = _ignore


def _inert_type(named: str) -> type[_Inert]:
    return type("Inert", (_Inert,), {"named": named})


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _inert_type(f"{module}.{name}")


def read(app: Celery, location: str | None) -> PeerContents:
    path = Path(location or app.conf.beat_schedule_filename).absolute()
    if path.suffix in _SUFFIXES and not dbm.whichdb(str(path)) and _parts(path.with_suffix("")):
        path = path.with_suffix("")  # Some formats add a suffix to the name that beat was given.
    if not _parts(path):
        raise InvalidInput(
            f"There is no state file at {path}. Give the name that stock beat had after -s."
        )
    require_size(path, sum(part.stat().st_size for part in _parts(path)))
    try:
        stored = _InertUnpickler(io.BytesIO(_pickled_entries(path))).load()
        entries = [_entry(name, pickled) for name, pickled in stored.items()]
    except Exception as error:
        raise InvalidInput(
            f"{path} cannot be read as stock beat's state file ({values.cause(error)}). "
            "Stop that beat, and import with the Python that it ran on."
        ) from None
    return PeerContents(str(path), entries)


def _parts(path: Path) -> list[Path]:
    named = (Path(f"{path}{ending}") for ending in ("", "-wal", *_SUFFIXES))
    return [part for part in named if part.is_file()]


def _pickled_entries(path: Path) -> bytes:
    """Reads a copy: merely opening the SQLite format leaves files beside it."""
    with tempfile.TemporaryDirectory() as folder:
        for part in _parts(path):
            shutil.copyfile(part, Path(folder, part.name))
        with dbm.open(str(Path(folder, path.name)), "r") as shelf:
            return bytes(shelf["entries"])


def _entry(name: object, pickled: Any) -> PeerEntry:
    entry = PeerEntry(str(name), "")
    with entry.noting_problems():
        _, task, last_run_at, runs, *_ = pickled.arguments
        entry.actor = values.key("task", task)
        entry.counts_from, entry.has_run = _instant(last_run_at), bool(runs)
        entry.obsolete = "beat_schedule no longer has it, so stock beat would drop it too."
    return entry


def _instant(pickled: Any) -> datetime:
    packed, *zone = pickled.arguments
    # Given its packed bytes, `datetime` unpacks them. With no zone, this host's is meant.
    moment: datetime = datetime(packed, _zone(*zone) if zone else None)  # type: ignore[call-arg,arg-type]
    return values.instant("last_run_at", moment.astimezone(UTC))


def _zone(pickled: Any) -> tzinfo | None:
    named, arguments = pickled.named, pickled.arguments
    if "ZoneInfo" in named:
        return ZoneInfo(arguments[0])
    if named == "datetime.timezone":
        return timezone(timedelta(*arguments[0].arguments))
    if named == "pytz._p" and len(arguments) > 1:
        return timezone(timedelta(seconds=arguments[1]))
    if named == "pytz._p":
        return ZoneInfo(arguments[0])
    if named == "pytz._UTC" or named.endswith(".tzutc"):
        return UTC
    if named.endswith((".LocalTimezone", ".tzlocal")):
        return None
    raise InvalidInput(f"Its last run is in a zone of the unknown type {quoted(named)}.")
