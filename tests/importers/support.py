"""The real peers, and short ways to read a report and a store."""

import fcntl
import io
import json
import subprocess
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path

from benchmarks.harness import peers
from celery_taskq_beat import list_schedules
from celery_taskq_beat.importers.exporting import export
from celery_taskq_beat.importers.run import import_from
from tests.support import services

NOW = datetime(2031, 4, 15, 12, 20, tzinfo=UTC)


def at(**offset):
    return NOW + timedelta(**offset)


@cache
def _peers_python():
    """The interpreter, or why there is none. Test processes take turns to install."""
    with open(peers.__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            return peers.python()
        except (OSError, subprocess.CalledProcessError) as error:
            return f"The other schedulers cannot be installed: {error}"


def written_by(peer, url, rows, settings, **more):
    """Has the real scheduler store the rows. Gives its own slots and messages, by name."""
    if isinstance(python := _peers_python(), str):
        services.missing(python)
    done = subprocess.run(
        [python, Path(__file__).with_name("peer_process.py"), peer, url, NOW.isoformat()],
        input=json.dumps({"rows": rows, "settings": settings, **more}, default=datetime.isoformat),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    answers = json.loads(done.stdout)
    for answer in answers.values():
        answer["slots"] = [datetime.fromisoformat(slot) for slot in answer["slots"]]
    return answers


def by_name(app):
    return {handle.name: handle for handle in list_schedules(app=app)}


def outcomes(report):
    return {note.name: note.outcome for note in report.notes}


def reasons(report):
    return {note.name: note.reason for note in report.notes}


def exported(app, **options):
    export(output := io.StringIO(), app=app, **options)
    return output.getvalue()


def load(app, text, **options):
    Path("export.json").write_text(text if isinstance(text, str) else json.dumps(text))
    return import_from("json", "export.json", app=app, **options)
