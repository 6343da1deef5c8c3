"""`run`, `resend` and `backfill`."""

from collections import Counter
from datetime import timedelta
from time import sleep
from typing import Any

import click
from celery import Celery

from celery_taskq_beat.api import bulk, fires
from celery_taskq_beat.api.handle import Backfill, ScheduleHandle
from celery_taskq_beat.cli.filters import actor_option, fire_options, is_bulk, with_instants
from celery_taskq_beat.cli.instants import InstantReader
from celery_taskq_beat.cli.lookup import find_schedule, name_option, refuse_mistyped
from celery_taskq_beat.cli.options import zone_for, zone_option
from celery_taskq_beat.cli.output import print_json, say, warn
from celery_taskq_beat.cli.support import (
    ProgressMeter,
    confirm,
    current_app,
    json_option,
    yes_option,
)
from celery_taskq_beat.errors import TaskqError
from celery_taskq_beat.model import Fire
from celery_taskq_beat.reports.health import START_BEAT, status
from celery_taskq_beat.reports.overview import store_time
from celery_taskq_beat.reports.wording import counted, local_time, schedule_label
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.timing.zones import zone_named

HUGE_BACKFILL = 1000
_MOST_REASONS = 10

force_option = click.option(
    "--force", is_flag=True, help="Override singleton and overlap, but never a cap."
)


@click.command()
@click.argument("actor")
@name_option
@force_option
@click.option("--idempotency-key", help="Fire only if no fire has had this key.")
@json_option
def run(
    actor: str, name: str | None, force: bool, idempotency_key: str | None, as_json: bool
) -> None:
    """Fire a schedule now; its next slot does not change."""
    app = current_app(with_tasks=True)
    handle, started = find_schedule(app, actor, name), store_time(app)
    fire = handle.run_now(force=force, idempotency_key=idempotency_key)
    if fire.created_at < started and idempotency_key and not as_json:
        say(f"Nothing was sent: fire {fire.id} ({fire.state}) has that idempotency key.")
    else:
        _report(fire, as_json)


@click.command()
@click.argument("fire_id", required=False)
@actor_option
@fire_options
@zone_option
@click.option("--all", "everything", is_flag=True, help="Every failed or lost fire in history.")
@force_option
@click.option("--dry-run", is_flag=True, help="Only count those that match.")
@yes_option
@json_option
def resend(
    fire_id: str | None,
    timezone: str | None,
    everything: bool,
    force: bool,
    dry_run: bool,
    yes: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    """Send again fires that failed, were lost or have not started.

    Give one FIRE_ID, which `history` lists, or give filters or `--all`. Filters select the failed
    and lost fires that are not yet resent, unless `--state` names another state.

    Each fire keeps its slot and arguments. A sent or lost one that never started keeps its task id
    too, so workers that have the guard run it once, however many copies arrive.
    """
    if not is_bulk(fire_id, "FIRE_ID", filters, everything):
        if dry_run:
            raise click.UsageError("--dry-run goes with filters, not with FIRE_ID.")
        _report(fires.resend(fire_id or "", force=force, app=current_app(with_tasks=True)), as_json)
        return
    app = current_app(with_tasks=True)
    runtime, now = Runtime.of(app), store_time(app)
    filters = with_instants(filters, InstantReader(zone_for(app, timezone), now))
    # Fires that are made while the question waits are not among those counted.
    bound = now + timedelta.resolution
    filters["until"] = min(filters["until"] or bound, bound)
    wanted = fires.fire_filter(**filters)
    matched, resent, left = bulk.count_to_resend(runtime, wanted), 0, Counter[str]()
    if not matched:
        refuse_mistyped(wanted.actor)
    elif not dry_run:
        confirm(f"Resend {counted(matched, 'fire')}?", yes=yes or matched == 1)
        with ProgressMeter("Resending", matched) as progress:
            for step in bulk.resend_in_steps(runtime, wanted, force=force):
                resent, left = resent + step.resent, left + step.left
                progress(resent + left.total())
    if as_json:
        print_json({"matched": matched, "resent": resent, "left": left})
    elif not matched:
        say("No fire that is still to resend matches.")
    elif dry_run:
        say(f"Would resend {counted(matched, 'fire')}.")
    else:
        say(f"Stored {counted(resent, 'fire')} for a beat to send again.")
    if resent and not status(app).beats:
        warn(f"No beat is alive, so they wait. {START_BEAT}")
    if left:
        _explain(left)


def _explain(left: Counter[str]) -> None:
    for reason, number in left.most_common(_MOST_REASONS):
        say(f"{counted(number, 'fire')}: {reason}", err=True)
    raise TaskqError(
        f"Not resent: {counted(left.total(), 'fire')}. Repeat the command once the cause has gone."
    )


def _report(fire: Fire, as_json: bool) -> None:
    label = schedule_label(fire.actor, fire.name)
    if as_json:
        print_json(fire)
    elif fire.state == "suppressed":
        say(f"Fire {fire.id} of {label} was suppressed. {fire.error}")
    elif fire.state == "unsent":
        say(f"Stored fire {fire.id} of {label}. It is not in the broker yet; a beat will send it.")
    else:
        say(f"Sent {label} as fire {fire.id}.")


@click.command()
@click.argument("actor")
@click.argument("start", required=False)
@click.argument("end", required=False)
@name_option
@zone_option
@click.option("--dry-run", is_flag=True, help="Only count the slots.")
@click.option("--cancel", is_flag=True, help="Drop what is left of the schedule's backfills.")
@click.option(
    "--wait/--no-wait",
    default=None,
    help=f"Show progress until all have fired; the default above {HUGE_BACKFILL:,} slots.",
)
@yes_option
@json_option
def backfill(
    actor: str,
    start: str | None,
    end: str | None,
    name: str | None,
    timezone: str | None,
    dry_run: bool,
    cancel: bool,
    wait: bool | None,
    yes: bool,
    as_json: bool,
) -> None:
    """Fire a schedule's past slots from START to END.

    Both ends are included, and are read in the schedule's zone. Beats fire each slot of the range,
    even one that has fired before.

    Above 1,000 slots the command asks first, and then shows progress until the last has fired.
    Interrupting the command does not stop the backfill. To stop it, run `backfill ACTOR --cancel`.
    """
    if cancel and (start or dry_run):
        raise click.UsageError("--cancel takes no range, and no --dry-run.")
    if not cancel and (start is None or end is None):
        raise click.UsageError("Give START and END, such as 2027-03-01 now.")
    app = current_app()
    handle = find_schedule(app, actor, name)
    if start is None or end is None:
        _cancel(handle, as_json)
        return
    zone, now = zone_for(app, timezone, handle.timezone), store_time(app)
    instants = InstantReader(zone, now)
    first, last = instants.read("START", start), instants.read("END", end, is_end=True)
    if last.astimezone(zone_named(zone)).date() == now.astimezone(zone_named(zone)).date():
        last = min(last, now)  # Today has not ended yet.
    found = handle.backfill(first, last, dry_run=True)
    is_huge = found.slots > HUGE_BACKFILL
    if found.slots and not dry_run:
        confirm(f"Fire {_range(found, handle)}?", yes=yes or not is_huge)
        found = handle.backfill(first, last)
    if as_json:
        print_json(found._asdict())
    elif not found.slots:
        say("The range has no past slot, so there is nothing to fire.")
    else:
        say(f"{'Would fire' if dry_run else 'Beat will fire'} {_range(found, handle)}.")
    if found.id is not None:
        _follow(app, handle, found, wait=is_huge if wait is None else wait)


def _range(found: Backfill, handle: ScheduleHandle) -> str:
    first, last = (
        local_time(slot, handle.timezone) for slot in (found.first_slot, found.last_slot) if slot
    )
    label = schedule_label(handle.actor, handle.name)
    when = first if first == last else f"from {first} to {last}"
    return f"{counted(found.slots, 'slot')} of {label}, {when}"


def _cancel(handle: ScheduleHandle, as_json: bool) -> None:
    cancelled = handle.cancel_backfills()
    if as_json:
        print_json({"cancelled": cancelled})
    else:
        say(f"Cancelled {counted(cancelled, 'backfill')}. Fires already made still run.")


def _follow(app: Celery, handle: ScheduleHandle, started: Backfill, *, wait: bool) -> None:
    if wait:
        say("Ctrl-C stops only the watching; `backfill --cancel` stops the backfill.", err=True)
    with ProgressMeter("Slots fired", started.slots) as progress:
        while left := sum(it.slots for it in handle.pending_backfills() if it.id == started.id):
            progress(started.slots - left)
            if not status(app).beats:
                warn(f"No beat is alive, so the backfill waits. {START_BEAT}")
                return
            if not wait:
                return
            sleep(1)
        progress(started.slots)
    if wait:
        say("The backfill has ended.", err=True)
