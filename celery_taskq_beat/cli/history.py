"""`history`: what fired."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

import click

from celery_taskq_beat.api.fires import list_fires
from celery_taskq_beat.api.schedules import get_schedule, get_schedule_by_id
from celery_taskq_beat.cli import views
from celery_taskq_beat.cli.instants import InstantReader
from celery_taskq_beat.cli.lookup import name_option, unless_mistyped
from celery_taskq_beat.cli.options import zone_for, zone_option
from celery_taskq_beat.cli.output import print_json, say
from celery_taskq_beat.cli.support import current_app, json_option
from celery_taskq_beat.errors import NotFound
from celery_taskq_beat.model import Fire, values
from celery_taskq_beat.reports.overview import store_time


@click.command()
@click.argument("actor", required=False)
@name_option
@click.option("--run-key", "--key", help="Only the fires of this one-off.")
@click.option("--state", metavar="STATE", help="Only those that are failed, lost, sent, and so on.")
@click.option("--source", metavar="SOURCE", help="One of: schedule, once, manual, backfill, call.")
@click.option("--tag", help="Only those with this tag.")
@click.option("--since", metavar="INSTANT", help="Only those made since then, such as '2h ago'.")
@click.option("--until", metavar="INSTANT", help="Only those made before then.")
@zone_option
@click.option("-n", "--limit", metavar="N", default="20", help="How many; 20 by default.")
@click.option("--all", "everything", is_flag=True, help="All of them.")
@json_option
def history(
    actor: str | None,
    name: str | None,
    since: str | None,
    until: str | None,
    timezone: str | None,
    limit: str,
    everything: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    """List fires, newest first."""
    app = current_app()
    most = None if everything else values.count("--limit", limit, least=1, most=10**9)
    zone = zone_for(app, timezone)
    instants = InstantReader(zone, store_time(app))
    filters["since"] = instants.optional("--since", since)
    filters["until"] = instants.optional("--until", until, is_end=True)
    if actor and name and not list(list_fires(actor, name, limit=1, app=app)):
        get_schedule(actor, name, app=app)  # It refuses a mistyped name.
    found: Iterator[Fire] = list_fires(actor, name, limit=most and most + 1, app=app, **filters)
    found = unless_mistyped(actor, found)

    @lru_cache(maxsize=10_000)
    def zone_of(schedule_id: int | None) -> str:
        try:
            return get_schedule_by_id(schedule_id, app=app).timezone if schedule_id else zone
        except NotFound:
            return zone

    if as_json:
        print_json(islice(found, most))
    else:
        views.print_fires(
            islice(found, most), lambda fire: zone_of(fire.schedule_id), empty="No fire matches."
        )
    if next(found, None):
        say(f"These are the newest {most:,}. For more, use --limit N or --all.", err=True)
