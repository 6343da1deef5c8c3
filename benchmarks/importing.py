"""Importing django-celery-beat's rows, beside making the same schedules one call at a time."""

import statistics
import sys
from pathlib import Path

from celery.schedules import crontab
from sqlalchemy import make_url

from benchmarks.harness import peers
from benchmarks.harness.report import Figure, main, progress
from benchmarks.harness.stage import seconds_of, stage
from celery_taskq_beat import create_schedule
from celery_taskq_beat.importers.exporting import export
from celery_taskq_beat.importers.run import import_from
from tests.support.databases import execute

SIZES = {"rows": 20_000}
ZONES = ["UTC", "Europe/Paris", "America/New_York", "Asia/Tokyo", "Australia/Sydney"]
TIMINGS = [(n * 7 % 60, n % 24, ZONES[n // 120]) for n in range(600)]

_FILL = """
import django
from django.conf import settings
from django.core.management import call_command
from django.utils.timezone import now, timedelta

settings.configure(INSTALLED_APPS=["django_celery_beat"], DATABASES={{"default": {database!r}}})
django.setup()
call_command("migrate", verbosity=0)
from django_celery_beat.models import CrontabSchedule, PeriodicTask

timings = CrontabSchedule.objects.bulk_create(
    CrontabSchedule(minute=minute, hour=hour, timezone=zone) for minute, hour, zone in {timings!r}
)
PeriodicTask.objects.bulk_create(
    (
        PeriodicTask(
            name=f"t{{n}}", task="note", crontab=timings[n % len(timings)], args=f"[{{n}}]",
            last_run_at=now() - timedelta(seconds=n), total_run_count=1,
        )
        for n in range({rows})
    ),
    batch_size=1000,
)
"""


def measure(options):
    progress(f"importing {options.rows:,} rows")
    with stage(options, python=peers.python()) as on:
        _fill_django(on, options.rows)
        note, file = on.producer(), Path(on.project.folder, "export.json")

        def timed_import(source, location, outcome):
            reports = []
            seconds = seconds_of(
                lambda: reports.append(import_from(source, location, app=note.app))
            )
            if reports[0].counts != {("schedule", outcome): options.rows}:
                raise RuntimeError(f"The import gave {reports[0].counts}.")
            return seconds

        def into_empty_store(source, location):
            execute(on.url, "TRUNCATE taskq_schedules")
            return timed_import(source, location, "created")

        def median(run, *arguments):
            return statistics.median(run(*arguments) for _ in range(options.repeats))

        first = median(into_empty_store, "django-celery-beat", on.url)
        repeat = median(timed_import, "django-celery-beat", on.url, "unchanged")
        with file.open("w") as output:
            exporting = seconds_of(export, output, app=note.app)
        from_json = median(into_empty_store, "json", str(file))
        execute(on.url, "TRUNCATE taskq_schedules")
        singly = seconds_of(_create_singly, note, options.rows)
    yield Figure("single create_schedule calls", singly, "s")
    yield Figure("import from django-celery-beat", first, "s")
    yield Figure("the same again", repeat, "s")
    yield Figure("export", exporting, "s")
    yield Figure("import from json", from_json, "s")
    yield Figure("django-celery-beat: rate over single calls'", singly / first, "x", at_least=5)
    yield Figure("json: rate over single calls'", singly / from_json, "x", at_least=5)


def _fill_django(on, rows):
    url = make_url(on.url)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": url.database}
    database |= {"HOST": url.host, "PORT": url.port, "USER": url.username, "PASSWORD": url.password}
    database = {name: value for name, value in database.items() if value}
    on.project.run("-c", _FILL.format(database=database, timings=TIMINGS, rows=rows), timeout=1800)


def _create_singly(note, rows):
    timings = [(crontab(minute, hour), zone) for minute, hour, zone in TIMINGS]
    for n in range(rows):
        when, zone = timings[n % len(timings)]
        create_schedule(note, when, name=f"t{n}", timezone=zone, args=[n], catch_up="latest")


if __name__ == "__main__":
    main(sys.modules[__name__])
