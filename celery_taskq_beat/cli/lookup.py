"""Finds what a command addresses, and suggests what was meant."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import TypeVar

import click
from celery import Celery

from celery_taskq_beat.api.handle import ScheduleHandle
from celery_taskq_beat.api.schedules import get_schedule, list_schedules
from celery_taskq_beat.cli.support import current_app
from celery_taskq_beat.errors import NotFound, nearest, quoted
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import schedules

Item = TypeVar("Item")

_SUGGESTIONS_FROM = 2000

name_option = click.option("--name", help="The schedule's name: in beat_schedule, its key.")


def find_schedule(
    app: Celery, actor: str, name: str | None, *, exactly: bool = False
) -> ScheduleHandle:
    """With no name, an actor's only schedule is taken, unless the address must be exact."""
    try:
        return get_schedule(actor, name or "", app=app)
    except NotFound as error:
        found = list(islice(list_schedules(actor, app=app), 2))
        if name is None and len(found) == 1 and not exactly:
            return found[0]
        if name is None and found:
            names = str(error).rpartition("does not exist. ")[2]
            raise NotFound(f"Say which schedule of {quoted(actor)}, with --name. {names}") from None
        entry = app.conf.beat_schedule.get(actor)
        if not found and isinstance(entry, dict) and entry.get("task", actor) != actor:
            raise NotFound(
                f"{quoted(actor)} is a schedule's name, and the task comes first. "
                f"Write: {entry['task']} --name {quoted(actor)}"
            ) from None
        raise


def unless_mistyped(actor: str | None, found: Iterator[Item]) -> Iterator[Item]:
    """An empty listing would hide a slip in the actor's name."""
    first = list(islice(found, 1))
    if not first:
        refuse_mistyped(actor)
    return chain(first, found)


def refuse_mistyped(actor: str | None) -> None:
    """For when nothing matches. Raises if the name is unknown and a similar one is known."""
    if actor is not None:
        app = current_app(with_tasks=True)
        with Runtime.of(app).reading() as link:
            known = {*app.tasks, *schedules.actors(link, _SUGGESTIONS_FROM)}
        if actor.strip() not in known and (hint := nearest(actor, known)):
            raise NotFound(f"Nothing is stored for {quoted(actor)}.{hint}")
