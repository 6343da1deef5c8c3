"""What each page reads."""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from pprint import pformat
from typing import Any, NamedTuple

from celery import Celery

from celery_taskq_beat.admin import charts
from celery_taskq_beat.admin.roles import Operator
from celery_taskq_beat.admin.visit import Visit
from celery_taskq_beat.api.fires import get_fire
from celery_taskq_beat.api.schedules import get_schedule_by_id
from celery_taskq_beat.errors import (
    InvalidInput,
    NotFound,
    StoreNotReady,
    StoreUnavailable,
    UnreadablePayload,
)
from celery_taskq_beat.model import Call, values
from celery_taskq_beat.model.rows import ScheduleRow
from celery_taskq_beat.reports import overview as reads
from celery_taskq_beat.reports.forecast import forecast
from celery_taskq_beat.reports.health import status
from celery_taskq_beat.reports.overview import Position
from celery_taskq_beat.reports.why_not import why_not
from celery_taskq_beat.timing.parsing import app_timezone
from celery_taskq_beat.timing.series import micros_of, moment_of

FIRES_SHOWN = 40
SKIPS_SHOWN = 10
_MAX_ARGUMENTS_SHOWN = 20_000
_POSITION = re.compile(r"([0-9]{0,17})-([0-9]{1,18})")


class Context(NamedTuple):
    app: Celery
    visit: Visit
    shows_arguments: bool
    nonce: str | None  # of the posted form
    operator: Operator
    editable_tasks: tuple[str, ...]


class AdminPage(NamedTuple):
    template: str
    values: dict[str, Any]


def overview(context: Context) -> AdminPage:
    app = context.app
    health = status(app)
    if health.store.state != "ready":
        error = StoreUnavailable if health.store.state == "unreachable" else StoreNotReady
        raise error(health.problems[0])
    zone, coming = app_timezone(app), forecast(app)
    return AdminPage(
        "overview",
        {
            "status": health,
            "now": health.now,
            "zone": zone,
            "trouble": reads.trouble(app),
            "forecast": coming,
            "chart": charts.of_forecast(coming, zone),
        },
    )


def schedules(context: Context) -> AdminPage:
    query = context.visit.query
    filters = {name: query.get(name, "").strip() for name in ("q", "actor", "state", "tag", "all")}
    listing = reads.browse(
        context.app,
        text=filters["q"] or None,
        actor=filters["actor"] or None,
        tag=filters["tag"] or None,
        state=filters["state"] or None,
        after=_position(query.get("after")),
        thorough=values.flag("all", filters["all"] or False),
    )
    last = listing.following
    return AdminPage(
        "schedules",
        {
            "listing": listing,
            "now": listing.now,
            "filters": filters,
            "states": reads.STATE_FILTERS,
            "reach": reads.SEARCH_REACH,
            "is_later_page": bool(query.get("after")),
            "following": last and f"{micros_of(last.due_at) if last.due_at else ''}-{last.id}",
        },
    )


def _position(text: str | None) -> Position | None:
    if not text:
        return None
    if not (found := _POSITION.fullmatch(text)):
        raise InvalidInput("The link to this page is damaged. Start from the first page.")
    return Position(moment_of(int(found[1])) if found[1] else None, int(found[2]))


def schedule(context: Context, schedule_id: int) -> AdminPage:
    handle = get_schedule_by_id(schedule_id, app=context.app)
    slots = []
    with suppress(InvalidInput):  # The page must open for a row whose timing cannot be read.
        slots = handle.next_slots()
    fires = handle.history(FIRES_SHOWN)
    return AdminPage(
        "schedule",
        {
            "row": handle.row,
            "switch": switch_of(handle.row),
            "skipped_slot": reads.slot_to_unskip(context.app, handle.row),
            "now": reads.store_time(context.app),
            "zone": handle.timezone,
            "why": why_not(handle),
            "slots": slots,
            "fires": fires,
            "skips": handle.skipped(SKIPS_SHOWN),
            "lateness": charts.of_fires(fires, charts.lateness, handle.timezone),
            "duration": charts.of_fires(fires, charts.duration, handle.timezone),
            "arguments": _arguments(context, lambda: handle.call),
        },
    )


def switch_of(row: ScheduleRow) -> str:
    """Stands for who disabled it and why, so that a form can say what its page showed."""
    return hashlib.sha256(ascii((row.disabled_by, row.disabled_note)).encode()).hexdigest()[:16]


def fire(context: Context, fire_id: str) -> AdminPage:
    app = context.app
    found, zone, schedule_id = get_fire(fire_id, app=app), app_timezone(app), None
    with suppress(NotFound):
        handle = get_schedule_by_id(found.schedule_id or 0, app=app)
        zone, schedule_id = handle.timezone, handle.id
    return AdminPage(
        "fire",
        {
            "fire": found,
            "schedule_id": schedule_id,
            "now": reads.store_time(app),
            "zone": zone,
            "arguments": _arguments(context, lambda: reads.call_of_fire(app, found.id)),
        },
    )


def one_off(context: Context) -> AdminPage:
    app, key = context.app, context.visit.query.get("key", "")
    story = reads.key_story(app, key) if key.strip() else None
    if story and not any(story) and key != key.strip():
        story = reads.key_story(app, key := key.strip())
    arguments = None
    if story and story.pending:
        arguments = _arguments(context, lambda: reads.call_of_one_off(app, key))
    return AdminPage(
        "one_off",
        {
            "key": key,
            "story": story,
            "now": reads.store_time(app),
            "zone": app_timezone(app),
            "arguments": arguments,
        },
    )


def _arguments(context: Context, read: Callable[[], Call | None]) -> str | None:
    """`None` while they are hidden, and then they are not even decoded."""
    if not context.shows_arguments:
        return None
    try:
        call = read()
    except UnreadablePayload as error:
        return str(error)
    parts = {name: part for name, part in call._asdict().items() if part} if call else {}
    text = "\n".join(f"{name} = {pformat(parts[name])}" for name in parts if name != "actor")
    is_long = len(text) > _MAX_ARGUMENTS_SHOWN
    return f"{text[:_MAX_ARGUMENTS_SHOWN]}\n(cut short)" if is_long else text or "None"
