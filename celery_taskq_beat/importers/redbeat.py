"""Reads RedBeat's entries from Redis."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, timezone
from functools import cache
from typing import Any
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo, available_timezones

from celery import Celery
from celery.schedules import crontab, schedule

from celery_taskq_beat.errors import ConfigurationError, InvalidInput, StoreUnavailable, quoted
from celery_taskq_beat.importers.records import PeerContents, PeerEntry
from celery_taskq_beat.model import values
from celery_taskq_beat.store.engine.bulk import chunks
from celery_taskq_beat.timing.rrule_text import FREQUENCIES

_TIMEOUT = 10
_WEEKDAYS = ("MO", "TU", "WE", "TH", "FR", "SA", "SU")
_NUMBER_PARTS = (
    "interval", "count", "bysetpos", "bymonth", "bymonthday", "byyearday", "byweekno",
    "byhour", "byminute", "bysecond",
)  # fmt: skip


def read(app: Celery, location: str | None) -> PeerContents:
    try:
        from redis import Redis, RedisError
    except ImportError:
        raise ConfigurationError(
            "Reading RedBeat needs the package redis. Install this one with its extra 'redis'."
        ) from None
    url = location or _setting(app, "redis_url") or app.conf.broker_url
    prefix = _setting(app, "key_prefix")
    prefix = "redbeat:" if prefix is None else prefix
    try:
        parts = urlsplit(url)
        # Only these parts are shown: a password may be before the host, or in the query.
        port = f":{parts.port}" if parts.port else ""
        shown = f"{parts.scheme}://{parts.hostname or ''}{port}{parts.path}"
        client = Redis.from_url(url, **({} if location else _client_options(app, url)))
        if "@" in shown:
            raise ValueError
    except (ValueError, TypeError, AttributeError):
        raise InvalidInput(
            "RedBeat's location is not the URL of one Redis server. Give LOCATION as "
            "redis://:password@host:6379/0, or rediss://...; behind Sentinel, give the master's."
        ) from None
    client.connection_pool.connection_kwargs.update(
        socket_timeout=_TIMEOUT, socket_connect_timeout=_TIMEOUT
    )
    try:
        with client:
            entries = list(_entries(client, prefix))
    except RedisError as error:
        raise StoreUnavailable(f"The source at {shown} failed: {values.cause(error)}") from None
    if not entries:
        raise InvalidInput(
            f"{shown} has no RedBeat entries under the prefix {quoted(prefix)}. "
            "Check the database's number, and the setting redbeat_key_prefix."
        )
    return PeerContents(shown, entries)


def _setting(app: Celery, name: str) -> Any:
    return app.conf.first(f"redbeat_{name}", f"REDBEAT_{name.upper()}")


def _client_options(app: Celery, url: str) -> dict[str, Any]:
    given = _setting(app, "redis_options") or {}
    options = {name: given[name] for name in ("username", "password", "db") if name in given}
    if url.startswith("rediss"):
        tls = _setting(app, "redis_use_ssl") or app.conf.broker_use_ssl
        options |= tls if isinstance(tls, dict) else {}
        options |= {name: value for name, value in given.items() if name.startswith("ssl_")}
    return options


def _entries(client: Any, prefix: str) -> Iterator[PeerEntry]:
    declared = client.smembers(f"{prefix}:statics")
    for keys in chunks(sorted(client.zrange(f"{prefix}:schedule", 0, -1))):
        pipeline = client.pipeline(transaction=False)
        for key in keys:
            pipeline.hmget(key, "definition", "meta")
        for key, fields in zip(keys, pipeline.execute(raise_on_error=False), strict=True):
            name = key.removeprefix(prefix.encode())
            entry = PeerEntry(name.decode(errors="replace"), "")
            if name in declared:
                entry.obsolete = "It came from beat_schedule, which no longer has it."
            with entry.noting_problems():
                _fill(entry, *fields)
            yield entry


def _fill(entry: PeerEntry, definition: bytes | None, meta: bytes | None) -> None:
    if not definition:
        entry.obsolete = "It has no definition, so RedBeat would remove it."
        return
    state = json.loads(meta or "{}", object_hook=_datetime)
    entry.counts_from = values.optional(values.instant, "last_run_at", state.get("last_run_at"))
    entry.has_run = bool(state.get("total_run_count"))
    entry.is_due = entry.counts_from is None
    given = json.loads(definition, object_hook=_datetime)
    entry.actor, entry.enabled = given["task"], bool(given.get("enabled", True))
    entry.options = {
        "args": given.get("args") or (),
        "static_payload": given.get("kwargs") or None,
        "options": given.get("options") or None,
    }
    timing = given["schedule"]
    kind = timing.pop("__type__", None) if isinstance(timing, dict) else "seconds"
    if kind == "seconds":
        entry.when = timing
    elif kind == "interval":
        entry.when = schedule(timing["every"], relative=timing.get("relative", False))
    elif kind == "crontab":
        entry.when = crontab(**timing)
    elif kind == "rrule":
        entry.when = _rule(timing)
        if timing.get("until") is not None:
            entry.options["end_at"] = datetime.fromtimestamp(timing["until"], UTC)
    else:
        raise InvalidInput(f"Its schedule is of the unknown type {quoted(kind)}.")


def _datetime(fields: dict[str, Any]) -> Any:
    if fields.get("__type__") != "datetime":
        return fields
    del fields["__type__"]
    zone = fields.pop("timezone", "UTC")
    zone = ZoneInfo(zone) if isinstance(zone, str) else timezone(timedelta(seconds=zone))
    return datetime(**fields, tzinfo=zone)


def _rule(given: dict[str, Any]) -> str:
    def listed(name: str) -> list[Any]:
        value = given.get(name)
        return [] if value is None else value if isinstance(value, list) else [value]

    if listed("byeaster"):
        raise InvalidInput("Its rule has byeaster, which an RRULE lacks. List the dates as RDATE.")
    frequency = given["freq"]
    parts = {name: listed(name) for name in _NUMBER_PARTS}
    parts["freq"] = [frequency if isinstance(frequency, str) else FREQUENCIES[frequency]]
    for name, part in (("byweekday", "byday"), ("wkst", "wkst")):
        days = (day["wkday"] if isinstance(day, dict) else day for day in listed(name))
        parts[part] = [_WEEKDAYS[day] for day in days]
    rule = ";".join(f"{name}={','.join(map(str, each))}" for name, each in parts.items() if each)
    if given.get("dtstart") is None:
        return rule
    # RedBeat keeps only the start's UTC offset, so its rules ignore daylight saving.
    offset = timedelta(minutes=given.get("dtstart_tz") or 0)
    start = datetime.fromtimestamp(given["dtstart"], timezone(offset))
    return f"DTSTART;TZID={_steady_zone(offset, start.year)}:{start:%Y%m%dT%H%M%S} RRULE:{rule}"


@cache
def _steady_zone(offset: timedelta, year: int) -> str:
    hours, rest = divmod(offset, timedelta(hours=1))
    if not rest:
        return f"Etc/GMT{-hours:+}" if hours else "UTC"
    seasons = [datetime(each, month, 1) for each in (year, year + 30) for month in (1, 7)]
    for name in sorted(available_timezones() - {"localtime"}):
        if all(ZoneInfo(name).utcoffset(season) == offset for season in seasons):
            return name
    raise InvalidInput(
        f"Its rule is fixed at {timezone(offset)}, which no zone keeps all year. "
        "Create it with an RRULE in the zone that you mean."
    )
