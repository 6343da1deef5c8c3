"""`migrate up` and `migrate status`."""

import sys

import click

from celery_taskq_beat.cli.output import print_json, say
from celery_taskq_beat.cli.refusals import SuggestingGroup
from celery_taskq_beat.cli.support import current_app, json_option
from celery_taskq_beat.model import values
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import schema
from celery_taskq_beat.store.schema import HEAD


@click.group(cls=SuggestingGroup)
def migrate() -> None:
    """Create, upgrade or check the store's tables."""


@migrate.command()
@click.option("--sql", is_flag=True, help="Print the statements, and do not connect.")
@click.option("--from", "since", metavar="REVISION", help="With --sql: the store's revision now.")
def up(sql: bool, since: str | None) -> None:
    """Create the store, or bring it up to date."""
    if since is not None and not sql:
        raise click.UsageError("--from goes with --sql. Without it, the store tells its revision.")
    database = Runtime.of(current_app()).database
    if sql:
        revision = since and f"{values.count('--from', since, least=1, most=int(HEAD)):04}"
        schema.write_sql(database, sys.stdout, revision)
        return
    found = schema.migrate(database)
    outcomes = {
        "missing": f"Created the store at {database}, at revision {HEAD}.",
        "behind": f"Upgraded the store at {database} from revision {found.revision} to {HEAD}.",
        "ready": f"The store at {database} is up to date, at revision {found.revision}.",
    }
    say(outcomes[found.verdict])


@migrate.command()
@json_option
def status(as_json: bool) -> None:
    """Show the store's revision; exit with 1 if it is not usable."""
    database = Runtime.of(current_app()).database
    found = schema.inspect(database)
    if as_json:
        print_json(
            {"store": str(database), "state": found.verdict, "head": HEAD, **found._asdict()}
        )
    found.require_ready(str(database))
    if not as_json:
        say(f"The store at {database} is ready, at revision {found.revision}.")
