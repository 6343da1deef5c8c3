"""`enable`, `disable`, `delete`, `skip` and `unskip`."""

from collections.abc import Callable

import click

from celery_taskq_beat.api.handle import ScheduleHandle
from celery_taskq_beat.api.tagged import Tagged
from celery_taskq_beat.cli.lookup import find_schedule, name_option
from celery_taskq_beat.cli.output import say
from celery_taskq_beat.cli.support import ProgressMeter, confirm, current_app, yes_option
from celery_taskq_beat.reports.why_not import skip_in_words, why_stopped
from celery_taskq_beat.reports.wording import counted, local_time, schedule_label

_NAMED_IN_QUESTION = 10

actor_argument = click.argument("actor", required=False)
tag_option = click.option("--tag", help="Every schedule with this tag (of ACTOR, if given).")


@click.command()
@actor_argument
@name_option
@tag_option
@click.option("--catch-up", is_flag=True, help="Owe the slots that passed, as after downtime.")
def enable(actor: str | None, name: str | None, tag: str | None, catch_up: bool) -> None:
    """Enable schedules, and clear their failures.

    Slots that passed while a schedule was disabled are recorded as skipped. With --catch-up,
    its catch_up option decides which of them fire; `backfill` fires them all.
    """
    target = _target(actor, name, tag)
    if isinstance(target, Tagged):
        _change_all("Enabled", target, lambda progress: target.enable(progress, catch_up=catch_up))
    else:
        say(f"Enabled {_label(target.enable(catch_up=catch_up))}. {_outlook(target)}")
        for skip in target.passed_over:
            say(skip_in_words(skip, target.timezone))


@click.command()
@actor_argument
@name_option
@tag_option
@click.option("--note", help="Why, for whoever looks next.")
def disable(actor: str | None, name: str | None, tag: str | None, note: str | None) -> None:
    """Disable schedules until an operator enables them."""
    target = _target(actor, name, tag)
    if isinstance(target, Tagged):
        _change_all("Disabled", target, lambda progress: target.disable(note, progress))
    else:
        say(f"Disabled {_label(target.disable(target.disabled_note if note is None else note))}.")


@click.command()
@actor_argument
@name_option
@tag_option
@yes_option
def delete(actor: str | None, name: str | None, tag: str | None, yes: bool) -> None:
    """Delete schedules; their fires stay in history.

    With --tag it asks first, and deletes all or none.
    """
    target = _target(actor, name, tag, exactly=True)
    if not isinstance(target, Tagged):
        target.delete()
        say(f"Deleted {_label(target)}.")
        return
    total = len(target.identities)
    if not yes:
        for identity in target.identities[:_NAMED_IN_QUESTION]:
            say(f"  {schedule_label(*identity)}", err=True)
        if total > _NAMED_IN_QUESTION:
            say(f"  and {total - _NAMED_IN_QUESTION:,} more", err=True)
    confirm(f"Delete {counted(total, 'schedule')}?", yes=yes)
    _change_all("Deleted", target, target.delete)


@click.command()
@click.argument("actor")
@name_option
def skip(actor: str, name: str | None) -> None:
    """Pass over a schedule's next slot."""
    handle = find_schedule(current_app(), actor, name)
    slot = local_time(handle.skip_next(), handle.timezone, weekday=True)
    say(f"{_label(handle)} will not fire for {slot}. {_outlook(handle)}")


@click.command()
@click.argument("actor")
@name_option
def unskip(actor: str, name: str | None) -> None:
    """Take back the latest skip of a slot still to come."""
    handle = find_schedule(current_app(), actor, name)
    slot = local_time(handle.unskip(), handle.timezone, weekday=True)
    say(f"{_label(handle)} no longer skips {slot}. {_outlook(handle)}")


def _target(
    actor: str | None, name: str | None, tag: str | None, *, exactly: bool = False
) -> ScheduleHandle | Tagged:
    if tag is not None and name is not None:
        raise click.UsageError("Give --name or --tag, not both.")
    if actor == "" or (tag is None and actor is None):
        raise click.UsageError("Give ACTOR, or --tag.")
    if tag is not None:
        return Tagged(tag, actor, app=current_app())
    assert actor is not None
    return find_schedule(current_app(), actor, name, exactly=exactly)


def _change_all(verb: str, target: Tagged, change: Callable[[ProgressMeter], int]) -> None:
    total = len(target.identities)
    with ProgressMeter("Schedules", total) as progress:
        changed = change(progress)
    rest = f" {total - changed:,} more with the tag needed no change." if changed < total else ""
    say(f"{verb} {counted(changed, 'schedule')}.{rest}")


def _label(handle: ScheduleHandle) -> str:
    return schedule_label(handle.actor, handle.name)


def _outlook(handle: ScheduleHandle) -> str | None:
    if handle.next_slot is None:
        return why_stopped(handle.row)
    return f"Next: {local_time(handle.next_slot, handle.timezone, weekday=True)}."
