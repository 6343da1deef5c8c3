"""`list`: every schedule, a page at a time."""

from datetime import datetime
from typing import Any

import click

from celery_taskq_beat.api.handle import ScheduleHandle
from celery_taskq_beat.api.schedules import list_schedules
from celery_taskq_beat.cli import views
from celery_taskq_beat.cli.lookup import unless_mistyped
from celery_taskq_beat.cli.output import Row, print_json, print_table
from celery_taskq_beat.cli.support import current_app, json_option
from celery_taskq_beat.reports.overview import store_time
from celery_taskq_beat.reports.why_not import why_stopped
from celery_taskq_beat.reports.wording import counted, local_time, relative, schedule_label
from celery_taskq_beat.rules.owed import ON_TIME


@click.command("list")
@click.argument("actor", required=False)
@click.option("--tag", help="Only schedules with this tag.")
@click.option("--state", metavar="STATE", help="Only enabled, disabled, finished or retired ones.")
@json_option
def list_(actor: str | None, tag: str | None, state: Any, as_json: bool) -> None:
    """List schedules, by task and name."""
    app = current_app()
    handles = unless_mistyped(actor, list_schedules(actor, tag=tag, state=state, app=app))
    if as_json:
        print_json(map(views.schedule_record, handles))
        return
    now = store_time(app)
    print_table(
        ("TASK [NAME]", "NEXT"),
        (_row(handle, now) for handle in handles),
        empty="No schedule matches." if actor or tag or state else "There are no schedules.",
        fixed=("NEXT",),
    )


def _row(handle: ScheduleHandle, now: datetime) -> Row:
    when, words = views.timing_lines(handle)
    next_ = local_time(handle.next_slot, handle.timezone) if handle.next_slot else handle.state
    trouble = why_stopped(handle.row) or _trouble(handle, now)
    return Row((schedule_label(handle.actor, handle.name), next_), (f"{when}  =  {words}", trouble))


def _trouble(handle: ScheduleHandle, now: datetime) -> str | None:
    if handle.consecutive_failures:
        return f"{counted(handle.consecutive_failures, 'failure')}: {handle.last_fire_error}"
    if handle.row.held:
        return "Held until the previous fire ends."
    if handle.next_fire_at and handle.next_fire_at <= now - ON_TIME:
        return f"Was due {relative(handle.next_fire_at, now)}; `show` says why it waits."
    return None
