"""Runs under the peers' Python: `peer_process.py PEER URL NOW`, with rows as JSON on its input.

It has the real scheduler store the rows and the app's `beat_schedule`. Then it asks that scheduler
when each row is due, 50 times over, and prints the answers and what it would send.
"""

import json
import sys
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from celery import Celery
from celery.schedules import crontab, schedule

PEER, URL, NOW = sys.argv[1], sys.argv[2], datetime.fromisoformat(sys.argv[3])
GIVEN = json.load(sys.stdin)
TIMES = ("last_run_at", "start_time", "expires", "clocked", "date_changed")
CRON_FIELDS = ("minute", "hour", "day_of_month", "month_of_year", "day_of_week")

app = Celery("proj", broker="memory://")
app.conf.update(GIVEN["settings"])
app.conf.beat_schedule = {"declared": {"task": "note", "schedule": 7200}}


def rows():
    for row in GIVEN["rows"]:
        yield {k: datetime.fromisoformat(v) if k in TIMES else v for k, v in row.items()}


def timing_models(row, models):
    """The fields of the row's timing, for the two schedulers that keep it in a table."""
    if "crontab" in row:
        fields = dict(zip(CRON_FIELDS, row.pop("crontab").split(), strict=True))
        return "crontab", models.CrontabSchedule(**fields, timezone=row.pop("zone", "UTC"))
    if "every" in row:
        return "interval", models.IntervalSchedule(every=row.pop("every"), period=row.pop("period"))
    if "solar" in row:
        return "solar", models.SolarSchedule(**row.pop("solar"))
    return "clocked", models.ClockedSchedule(clocked_time=row.pop("clocked"))


def django_entries():
    import django
    import pymysql
    from django.conf import settings
    from django.core.management import call_command

    pymysql.install_as_MySQLdb()
    settings.configure(INSTALLED_APPS=["django_celery_beat"], **GIVEN["django"])
    django.setup()
    call_command("migrate", verbosity=0)
    from django_celery_beat import models, schedulers

    schedulers.DatabaseScheduler(app)
    tasks = models.PeriodicTask.objects
    for row in rows():
        changed = row.pop("date_changed", NOW)
        if row["name"] != "declared":
            kind, timing = timing_models(row, models)
            timing.save()
            tasks.create(**row, **{kind: timing})
        tasks.filter(name=row["name"]).update(date_changed=changed, **row)
    return [schedulers.ModelEntry(task, app=app) for task in tasks.all()]


def sqlalchemy_entries():
    from sqlalchemy_celery_beat import models, schedulers

    scheduler = schedulers.DatabaseScheduler(app=app, dburi=URL)
    session = scheduler.Session()
    for row in rows():
        if row["name"] == "declared":
            session.query(models.PeriodicTask).filter_by(name="declared").update(row)
        else:
            _, timing = timing_models(row, models)
            session.add(timing)
            session.flush()
            session.add(models.PeriodicTask(**row, schedule_model=timing))
        session.commit()
    session.close()
    tasks = scheduler.Session().query(models.PeriodicTask).all()
    return [schedulers.ModelEntry(task, scheduler.Session, app=app) for task in tasks]


def redbeat_entries():
    from dateutil.rrule import weekdays
    from redbeat import RedBeatScheduler, RedBeatSchedulerEntry
    from redbeat.schedules import rrule

    RedBeatScheduler(app)
    for row in rows():
        last_run_at = row.pop("last_run_at").astimezone(app.timezone)
        if "crontab" in row:
            when = crontab(**dict(zip(CRON_FIELDS, row.pop("crontab").split(), strict=True)))
        elif "rrule" in row:
            parts = row.pop("rrule")
            for name in {"dtstart", "until"} & parts.keys():
                parts[name] = datetime.fromisoformat(parts[name])
            if "byweekday" in parts:
                parts["byweekday"] = [weekdays[day] for day in parts["byweekday"]]
            when = rrule(**parts)
        else:
            when = schedule(row.pop("seconds"), relative=row.pop("relative", False))
        entry = RedBeatSchedulerEntry(schedule=when, app=app, **row).save()
        entry.next(last_run_at=last_run_at)
    key = RedBeatSchedulerEntry.generate_key
    return [RedBeatSchedulerEntry.from_key(key(app, row["name"]), app=app) for row in rows()]


def coming_slots(entry):
    """When the peer's schedule object says it is due, if each run is exactly on time."""
    when, model = entry.schedule, getattr(entry, "model", None)
    zone = getattr(when, "tz", None) or ZoneInfo("UTC")
    last = entry.last_run_at if entry.last_run_at.tzinfo else entry.last_run_at.replace(tzinfo=UTC)
    start = getattr(model, "start_time", None)
    start = start and (start if start.tzinfo else start.replace(tzinfo=UTC))
    slots = []
    if start and isinstance(when, crontab):
        last = max(last, start - timedelta(seconds=1))
    while len(slots) < 50:
        when.nowfun = lambda last=last: last.astimezone(zone)
        wait = when.remaining_estimate(last.astimezone(zone))
        if wait is None:
            break
        last = max(last.astimezone(UTC) + wait, start or last)
        slots.append(last.astimezone(UTC))
    return slots


def answer(entry):
    repeats = type(entry.schedule).__name__ not in ("clocked", "solar")
    sends = {"args": entry.args or [], "kwargs": entry.kwargs, "options": entry.options}
    return {"slots": coming_slots(entry) if repeats else [], **sends}


entries = {"django": django_entries, "sqlalchemy": sqlalchemy_entries, "redbeat": redbeat_entries}
answers = {entry.name: answer(entry) for entry in entries[PEER]()}
print(json.dumps(answers, default=lambda moment: moment.astimezone(UTC).isoformat()))
