"""`create` and `update`."""

from datetime import datetime
from typing import Any

import click

from celery_taskq_beat.api.handle import ScheduleHandle
from celery_taskq_beat.api.schedules import create_schedule
from celery_taskq_beat.cli import options, views
from celery_taskq_beat.cli.instants import InstantReader
from celery_taskq_beat.cli.lookup import find_schedule, name_option
from celery_taskq_beat.cli.output import print_fields, print_json, say, warn
from celery_taskq_beat.cli.support import current_app, json_option
from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.model.options import EDITABLE
from celery_taskq_beat.reports.overview import store_time
from celery_taskq_beat.reports.why_not import effects_of_edit, why_stopped
from celery_taskq_beat.reports.wording import calendar_warning, schedule_label


@click.command()
@click.argument("actor")
@options.expression_argument("WHEN")
@options.schedule_options("name", *EDITABLE)
@options.queue_option
@options.priority_option
@click.option("--disabled", is_flag=True, help="Store it disabled.")
@click.option("--replace", is_flag=True, help="If it exists, give it this definition instead.")
@options.remote_option
@json_option
def create(
    actor: str, when: str, disabled: bool, replace: bool, remote: bool, as_json: bool, **given: Any
) -> None:
    """Store a new schedule.

    ACTOR is a task's name. WHEN is a cron string, an interval such as 90s, or an RRULE.
    """
    app = current_app(with_tasks=True)
    now = store_time(app)
    instants = InstantReader(options.zone_for(app, given["timezone"]), now)
    handle = create_schedule(
        options.actor_for(app, actor, remote=remote),
        when,
        enabled=not disabled,
        replace=replace,
        app=app,
        **options.read_options(given, instants, dict),
    )
    _report("Stored" if replace else "Created", handle, now, as_json)


@click.command()
@click.argument("actor")
@options.expression_argument("[WHEN]", required=False)
@name_option
@options.schedule_options(*EDITABLE)
@options.queue_option
@options.priority_option
@click.option(
    "--clear",
    metavar="OPTION",
    multiple=True,
    help="Put an option back to its default, as in --clear end-at. May be repeated.",
)
@json_option
def update(
    actor: str,
    when: str | None,
    name: str | None,
    clear: tuple[str, ...],
    as_json: bool,
    **given: Any,
) -> None:
    """Change a schedule's timing or options.

    What is not given stays. --tag, --exclude and each JSON option replace the stored value.
    """
    cleared = options.cleared_options(clear)
    for option in cleared:
        if given[option] is not None:
            raise InvalidInput(f"{option} is both given and cleared. Keep one.")
    app = current_app(with_tasks=True)
    handle, now = find_schedule(app, actor, name, exactly=True), store_time(app)
    stored_zone = None if "timezone" in cleared else handle.timezone
    instants = InstantReader(options.zone_for(app, given["timezone"], stored_zone), now)

    def kept_options() -> dict[str, Any]:
        kept = {} if "options" in cleared else handle.options
        return {option: kept[option] for option in kept.keys() - {*cleared}}

    changes = dict.fromkeys({*cleared} - {*options.SEND_OPTIONS})
    changes |= options.read_options(given, instants, kept_options)
    if "options" not in changes and {*cleared} & {*options.SEND_OPTIONS}:
        changes["options"] = kept_options()
    if when is None and not changes:
        raise InvalidInput("There is nothing to change. Give a new WHEN, or an option.")
    _report("Updated", handle.update(when, **changes), now, as_json)


def _report(verb: str, handle: ScheduleHandle, now: datetime, as_json: bool) -> None:
    notes = effects_of_edit(handle, now)
    slots, zone = handle.next_slots(), handle.timezone
    if as_json:
        print_json(views.schedule_record(handle) | {"next_slots": slots, "notes": notes})
    else:
        say(f"{verb} {schedule_label(handle.actor, handle.name)}.")
        print_fields(
            {
                "When": views.timing_lines(handle),
                "Next": views.slot_lines(slots, zone, now) or why_stopped(handle.row),
            }
        )
        for note in notes:
            say(note)
    if warning := calendar_warning(handle.row, slots):
        warn(warning)
    views.warn_of_seconds_first(handle.kind, handle.expression)
