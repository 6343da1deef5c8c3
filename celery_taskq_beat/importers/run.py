"""An import, from reading the source to the commit."""

import os
import tempfile
from contextlib import ExitStack, closing, suppress

from celery import Celery

from celery_taskq_beat.errors import InvalidInput, nearest, quoted
from celery_taskq_beat.importers import (
    SOURCES,
    celerybeat,
    crontab,
    django_source,
    document,
    peer_tables,
    redbeat,
)
from celery_taskq_beat.importers.preparing import Preparer
from celery_taskq_beat.importers.records import ImportReport, OnProgress, refuse_dumpdata
from celery_taskq_beat.importers.storing import Storer
from celery_taskq_beat.model.changes import current_author, through
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.schedules.reconciling import require_own_store
from celery_taskq_beat.settings import FOLLOWED
from celery_taskq_beat.store import beats, followed, schema
from celery_taskq_beat.store.engine.database import Database, parse_url

_READERS = {
    "django-celery-beat": peer_tables.read_django,
    "sqlalchemy-celery-beat": peer_tables.read_sqlalchemy,
    "redbeat": redbeat.read,
    "celerybeat": celerybeat.read,
    "crontab": crontab.read,
}


def import_from(
    source: str,
    location: str | None = None,
    *,
    dry_run: bool = False,
    app: Celery | None = None,
    on_progress: OnProgress = lambda step, done, total: None,
) -> ImportReport:
    """Stores every row that can be carried over, in one transaction, and lists the others."""
    source = source.strip().lower().replace("_", "-")
    if source not in SOURCES:
        raise InvalidInput(
            f"The source {quoted(source)} is unknown.{nearest(source, SOURCES)} "
            f"Choose from: {', '.join(SOURCES)}."
        )
    if location and os.path.isfile(location):  # Most sources would only say that it is no URL.
        with suppress(OSError), open(location, "rb") as file:
            refuse_dumpdata(location, file.read(1000))
    runtime = Runtime.of(app)
    if source == runtime.settings.follow and not dry_run:
        raise InvalidInput(f"taskq_follow is set, so beat copies {source} by itself. Start beat.")
    runtime.app.loader.import_default_modules()
    report = ImportReport(source, str(runtime.database), dry_run)
    with ExitStack() as stack:
        database = runtime.database
        state = schema.inspect(database)
        if dry_run and state.verdict == "missing":
            report.warnings.append(f"There is no store yet. Run {schema.MIGRATE} first.")
            database = _empty_store(runtime, stack)
        else:
            state.require_ready(str(database))
        with database.connect() as link:
            now = link.now()
        # Taken before the rows are read, so that a change in between shows as one.
        snapshot = django_source.snapshot() if source == FOLLOWED and not dry_run else None
        if source == "json":
            report.location = str(location)
            cargo = document.read(runtime, location, report, now, on_progress)
        else:
            report.location, entries, warnings = _READERS[source](runtime.app, location)
            report.warnings += warnings
            cargo = Preparer(runtime, report, now).prepare(entries, on_progress)
        cargo.sort()
        with database.connect() if dry_run else database.transaction() as link:
            # The lock keeps out other imports, and beats that reconcile.
            require_own_store(beats.read_tenancy(link, lock=not dry_run), runtime.app)
            with through("import", current_author().who):
                Storer(runtime, link, report).store(cargo, on_progress)
            if snapshot:
                followed.note_import(link, *snapshot)
    return report


def _empty_store(runtime: Runtime, stack: ExitStack) -> Database:
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="taskq-"))
    database = Database(parse_url(f"sqlite:///{folder}/empty.sqlite3"), clock=runtime.clock)
    schema.migrate(stack.enter_context(closing(database)))
    return database
