"""`show`: one schedule in full, and why it did not fire."""

import json
from contextlib import suppress
from datetime import datetime
from typing import Any

import click

from celery_taskq_beat.api.handle import Backfill, ScheduleHandle
from celery_taskq_beat.cli import views
from celery_taskq_beat.cli.lookup import find_schedule, name_option
from celery_taskq_beat.cli.options import SEND_OPTIONS
from celery_taskq_beat.cli.output import print_bullets, print_fields, print_json, say
from celery_taskq_beat.cli.support import current_app, json_option
from celery_taskq_beat.errors import InvalidInput, UnreadablePayload
from celery_taskq_beat.reports.overview import store_time
from celery_taskq_beat.reports.why_not import skip_in_words, why_not
from celery_taskq_beat.reports.wording import (
    calendar_warning,
    counted,
    local_time,
    options_in_words,
    relative,
    span,
)

_RECENT = 5
_SHOWN_APART = ("name", "timezone", "catch_up", "catch_up_window", "overlap", "max_runs")
_OWNERS = {"code": "code (change its declaration to edit it)", "operator": "operator"}


@click.command()
@click.argument("actor")
@name_option
@click.option("--show-args", is_flag=True, help="Also print its arguments and send options.")
@json_option
def show(actor: str, name: str | None, show_args: bool, as_json: bool) -> None:
    """Show one schedule, and why it last did not fire."""
    app = current_app(with_tasks=show_args)
    handle = find_schedule(app, actor, name)
    slots: list[datetime] = []
    backfills: list[Backfill] = []
    with suppress(InvalidInput):  # A row whose timing cannot be read is the one to look at.
        slots, backfills = handle.next_slots(_RECENT), handle.pending_backfills()
    reason, fires, skips = why_not(handle), handle.history(_RECENT), handle.skipped(_RECENT)
    call = _call(handle) if show_args else _routing(handle)
    if as_json:
        print_json(
            views.schedule_record(handle)
            | call
            | {"why_not": reason, "next_slots": slots, "fires": fires}
            | {"skips": [skip._asdict() for skip in skips]}
            | {"backfills": [backfill._asdict() for backfill in backfills]}
        )
        return
    zone, now = handle.timezone, store_time(app)
    print_fields(
        {"Task": handle.actor, "Name": handle.name, "State": handle.state, "Why not": reason}
        | {"When": views.timing_lines(handle)}
        | {"Next": views.slot_lines(slots, zone, now)}
        | {"Calendar": calendar_warning(handle.row, slots)}
        | {"Backfill": [_backfill(backfill, zone) for backfill in backfills]}
        | _details(handle, now)
        | {_label(name): _text(value) for name, value in call.items() if value or value == 0}
    )
    say()
    views.print_fires(fires, lambda _: zone, empty="It has no fires in history.")
    print_bullets("Skipped", (skip_in_words(skip, zone) for skip in skips))


def _details(handle: ScheduleHandle, now: datetime) -> dict[str, Any]:
    def at(moment: datetime | None) -> str | None:
        return f"{local_time(moment, handle.timezone)}, {relative(moment, now)}" if moment else None

    strikes = handle.consecutive_failures
    window = "" if handle.catch_up != "all" else f", up to {span(handle.catch_up_window)} back"
    return {
        "Last fired": at(handle.last_fired_at) or "never",
        "Runs": f"{handle.run_count:,}" + (f" of {handle.max_runs:,}" if handle.max_runs else ""),
        "Failures": f"{strikes} in a row" if strikes else None,
        "Last error": handle.last_fire_error,
        "Catch up": handle.catch_up + window,
        "Overlap": handle.overlap,
        **options_in_words(handle.row, apart_from=_SHOWN_APART),
        "Owner": _OWNERS.get(handle.owner, handle.owner),
        "Changed": at(handle.updated_at),
    }


def _backfill(backfill: Backfill, zone: str) -> str:
    assert backfill.first_slot is not None
    return f"{counted(backfill.slots, 'slot')} left, from {local_time(backfill.first_slot, zone)}"


def _call(handle: ScheduleHandle) -> dict[str, Any]:
    _, args, kwargs, options, canvas = handle.call
    return {"args": args, "static_payload": kwargs, "options": options, "canvas": canvas}


def _routing(handle: ScheduleHandle) -> dict[str, Any]:
    """Other send options may hold arguments, as links and headers do."""
    with suppress(UnreadablePayload):
        options = handle.options
        return {name: options[name] for name in SEND_OPTIONS if name in options}
    return {}


def _label(name: str) -> str:
    return name.removeprefix("static_").capitalize()


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=repr)
