"""Reads django-celery-beat and sqlalchemy-celery-beat, whose tables are nearly alike."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from celery import Celery
from celery.schedules import crontab
from kombu.utils.json import loads

from celery_taskq_beat import values
from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.importers.findings import Entry, Found
from celery_taskq_beat.store import peers
from celery_taskq_beat.store.database import Database, parse_url
from celery_taskq_beat.store.link import Link
from celery_taskq_beat.store.peers import Record

_KINDS = ("interval", "crontab", "solar", "clocked")
_CRON_FIELDS = ("minute", "hour", "day_of_week", "day_of_month", "month_of_year")
_ROUTING = ("queue", "exchange", "routing_key", "priority")


class _Habits(NamedTuple):
    is_django: bool
    has_zones: bool = True  # otherwise crontabs are in the app's zone, and times are naive UTC
    session_zone: tzinfo | None = None  # in which PostgreSQL takes and gives naive times


def read_django(app: Celery, location: str | None) -> Found:
    settings: Any = getattr(sys.modules.get("django.conf"), "settings", None)
    habits = _Habits(is_django=True)
    if has_settings := settings is not None and settings.configured:
        has_zones = getattr(settings, "DJANGO_CELERY_BEAT_TZ_AWARE", True)
        habits = _Habits(True, has_zones, None if settings.USE_TZ else ZoneInfo(settings.TIME_ZONE))
    if location:
        database = Database(parse_url(location, "LOCATION"))
        return _read(peers.link_to(database), str(database), habits)
    if not has_settings:
        raise InvalidInput("The app has no Django settings. Give the database's URL as LOCATION.")
    from django.db import connection

    where = f"Django's default database ({connection.settings_dict['NAME']})"
    return _read(peers.link_through_django(connection), where, habits)


def read_sqlalchemy(app: Celery, location: str | None) -> Found:
    url = parse_url(location or app.conf.get("beat_dburi") or "sqlite:///schedule.db", "LOCATION")
    database = Database(url, schema=app.conf.get("beat_schema"))
    return _read(peers.link_to(database), str(database), _Habits(is_django=False))


def _read(linked: AbstractContextManager[Link], where: str, habits: _Habits) -> Found:
    prefix = "django_celery_beat_" if habits.is_django else "celery_"
    with linked as link:
        tasks = peers.read_table(link, f"{prefix}periodictask")
        tables = [peers.read_table(link, f"{prefix}{kind}schedule") for kind in _KINDS]
    if tasks is None:
        raise InvalidInput(
            f"{where} has no table {prefix}periodictask. Give the old scheduler's database URL."
        )
    if link.dialect.name != "postgresql":
        habits = habits._replace(session_zone=None)
    timings = {
        (kind, row["id"]): row
        for kind, rows in zip(_KINDS, tables, strict=True)
        for row in rows or ()
    }
    tasks.sort(key=lambda task: task["id"])
    return Found(where, [_entry(task, timings, habits) for task in tasks])


def _entry(task: Record, timings: Mapping[tuple[str, Any], Record], habits: _Habits) -> Entry:
    def instant(row: Record, column: str) -> datetime | None:
        moment = row.get(column)
        if moment and (zone := habits.session_zone):
            wall = moment.astimezone(zone) if moment.tzinfo else moment
            moment = wall.replace(tzinfo=zone if habits.has_zones else UTC)
        return values.optional(values.instant, column, moment)

    is_spent = task.get("one_off") and task["total_run_count"]
    entry = Entry(task["name"], task["task"], enabled=bool(task["enabled"]) and not is_spent)
    with entry.noting_problems():
        last_run_at, start_at = instant(task, "last_run_at"), instant(task, "start_time")
        entry.has_run = last_run_at is not None
        if start_at and not entry.has_run:
            entry.counts_from = start_at - timedelta.resolution
        else:
            entry.counts_from = last_run_at or instant(task, "date_changed")
        expires = instant(task, "expires")
        end_at = expires and expires - timedelta.resolution
        kind, timing = _timing(task, timings)
        if kind == "clocked":
            clocked = values.instant("clocked_time", instant(timing, "clocked_time"))
            entry.run_at = max(clocked, start_at or clocked)
            if is_spent:
                entry.obsolete = "It has run."
        entry.options = {
            "args": _json(task, "args") or (),
            "static_payload": _json(task, "kwargs") or None,
            "options": _send_options(task, expires, habits),
            "description": task.get("description") or None,
            "start_at": start_at,
            "end_at": end_at,
            "max_runs": 1 if task.get("one_off") else None,
        }
        if kind == "interval":
            entry.when = timedelta(**{timing["period"].lower(): timing["every"]})
        elif kind == "crontab":
            entry.when = _crontab(*(timing[name] for name in _CRON_FIELDS))
            if habits.has_zones and "timezone" in timing:
                entry.options["timezone"] = timing["timezone"] or "UTC"
        elif kind == "solar":
            entry.problem = _solar_advice(entry, timing)
    return entry


def _timing(task: Record, timings: Mapping[tuple[str, Any], Record]) -> tuple[str, Record]:
    for kind in _KINDS:
        is_named = task.get("discriminator") == f"{kind}schedule"
        key = task["schedule_id"] if is_named else task.get(f"{kind}_id")
        if timing := timings.get((kind, key)):
            return kind, timing
    raise InvalidInput("It has no interval, crontab, solar or clocked row. Give it one there.")


@lru_cache(maxsize=4096)
def _crontab(*fields: str) -> Any:
    return crontab(**dict(zip(_CRON_FIELDS, fields, strict=True)))


def _json(task: Record, column: str) -> Any:
    try:
        return loads(task.get(column) or "null")
    except ValueError:
        raise InvalidInput(f"Its column {column} is not valid JSON. Mend it there.") from None


def _send_options(task: Record, expires: datetime | None, habits: _Habits) -> dict[str, Any]:
    options = {name: task[name] for name in _ROUTING if task.get(name) not in (None, "")}
    if expiry := expires or task.get("expire_seconds"):
        options["expires"] = expiry
    headers = _json(task, "headers") or {}
    if not isinstance(headers, dict):
        raise InvalidInput("Its column headers is not a JSON object. Mend it there.")
    # Each sends the row's name in its own place, where result backends and tasks look for it.
    (headers if habits.is_django else options)["periodic_task_name"] = task["name"]
    return options | ({"headers": headers} if headers else {})


def _solar_advice(entry: Entry, timing: Record) -> str:
    place = (timing["event"].lower(), float(timing["latitude"]), float(timing["longitude"]))
    given = {"kwargs": entry.options["static_payload"]}
    given |= {name: entry.options[name] for name in ("args", "options", "max_runs")}
    rest = "".join(f", {key!r}: {value!r}" for key, value in given.items() if value)
    return (
        "A solar schedule needs code to evaluate it. Add this to beat_schedule, and import again "
        f"to carry over its last run: {entry.name!r}: "
        f"{{'task': {entry.actor!r}, 'schedule': solar{place}{rest}}}"
    )
