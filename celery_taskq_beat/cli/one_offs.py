"""`once add`, `once list` and `once cancel`."""

from datetime import datetime
from typing import Any

import click

from celery_taskq_beat.api.one_offs import (
    OneOff,
    ScheduledEntry,
    cancel_scheduled,
    list_scheduled,
    schedule_many,
)
from celery_taskq_beat.cli import options
from celery_taskq_beat.cli.instants import InstantReader
from celery_taskq_beat.cli.lookup import unless_mistyped
from celery_taskq_beat.cli.output import Row, print_fields, print_json, print_table, say, warn
from celery_taskq_beat.cli.support import SuggestingGroup, current_app, json_option
from celery_taskq_beat.errors import NotFound, quoted
from celery_taskq_beat.model import values
from celery_taskq_beat.reports.overview import store_time
from celery_taskq_beat.reports.wording import local_time, relative
from celery_taskq_beat.rules.owed import ON_TIME


@click.group(cls=SuggestingGroup)
def once() -> None:
    """Add, list and cancel single future calls."""


@once.command()
@click.argument("actor")
@click.option("--at", "--run-at", metavar="INSTANT", help="When, such as '2027-03-01 09:00'.")
@click.option("--in", "--run-in", "run_in", metavar="DURATION", help="How soon, such as 48h.")
@options.zone_option
@click.option("--run-key", "--key", help="Its name. A pending one-off with it is replaced.")
@click.option("--idempotency-key", help="Fire only if no fire has had this key.")
@options.schedule_options("args", "static_payload", "identity_key", "tags")
@options.queue_option
@options.priority_option
@options.remote_option
@json_option
def add(
    actor: str,
    at: str | None,
    run_in: str | None,
    timezone: str | None,
    args: list[Any] | None,
    static_payload: dict[str, Any] | None,
    remote: bool,
    as_json: bool,
    **fields: Any,
) -> None:
    """Store one call of a task, to fire later."""
    if (at is None) == (run_in is None):
        raise click.UsageError("Give either --at INSTANT or --in DURATION.")
    app = current_app(with_tasks=True)
    zone, now = options.zone_for(app, timezone), store_time(app)
    run_at = InstantReader(zone, now).optional("--at", at) or now + values.duration("--in", run_in)
    task = options.actor_for(app, actor, remote=remote)
    one_off = OneOff(task, args or (), static_payload, run_at=run_at, **fields)
    entry = schedule_many([one_off], app=app)[0]
    if as_json:
        print_json(entry)
    elif entry.was_existing:
        say(f"Nothing was stored: task {entry.task_id} has that idempotency key.")
    else:
        say(f"{'Replaced the' if entry.replaced else 'Stored a'} one-off of {entry.actor}.")
        at = f"{local_time(run_at, zone, weekday=True)}, {relative(run_at, now)}"
        print_fields({"Fires": at, "Run key": entry.run_key, "Task id": entry.task_id})
    if run_at < now and not entry.was_existing:
        warn("That time has passed, so it fires at the next tick.")


@once.command("list")
@click.argument("actor", required=False)
@click.option("--run-key", "--key", help="Only the one with this key.")
@click.option("--tag", help="Only those with this tag.")
@click.option("--since", metavar="INSTANT", help="Only those due then or later.")
@click.option("--before", metavar="INSTANT", help="Only those due before then.")
@options.zone_option
@json_option
def list_(
    actor: str | None,
    since: str | None,
    before: str | None,
    timezone: str | None,
    as_json: bool,
    **filters: Any,
) -> None:
    """List pending one-offs, soonest first."""
    app = current_app()
    zone, now = options.zone_for(app, timezone), store_time(app)
    instants = InstantReader(zone, now)
    filters["since"] = instants.optional("--since", since)
    filters["before"] = instants.optional("--before", before)
    entries = unless_mistyped(actor, list_scheduled(actor=actor, app=app, **filters))
    if as_json:
        print_json(entries)
    else:
        rows = (_row(entry, zone, now) for entry in entries)
        empty = "No pending one-off matches."
        print_table(("FIRES", "RUN KEY", "TASK"), rows, empty=empty, fixed=("FIRES",))


def _row(entry: ScheduledEntry, zone: str, now: datetime) -> Row:
    late = f"Was due {relative(entry.run_at, now)}." if entry.run_at <= now - ON_TIME else None
    return Row((local_time(entry.run_at, zone), entry.run_key, entry.actor), (late, entry.error))


@once.command()
@click.argument("run_key")
def cancel(run_key: str) -> None:
    """Remove a pending one-off, which then never runs."""
    if not cancel_scheduled(run_key, app=current_app()):
        raise NotFound(
            f"No one-off is pending with the key {quoted(run_key)}, so nothing was cancelled. "
            "`celery taskq history --run-key KEY` tells whether it has fired."
        )
    say(f"Cancelled {run_key}.")
