"""`status`. A liveness probe runs it often, so `--local` loads nothing of the store."""

from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING

import click

from celery_taskq_beat.beat.liveness import seconds_since_tick
from celery_taskq_beat.cli.output import print_bullets, print_fields, print_json, say
from celery_taskq_beat.cli.support import current_app, in_shell_words, json_option
from celery_taskq_beat.model import values
from celery_taskq_beat.reports.wording import counted, relative, span

if TYPE_CHECKING:
    from celery_taskq_beat.reports.health import Status


@click.command()
@click.option("--local", is_flag=True, help="Only ask whether this host's beat is ticking.")
@click.option(
    "--max-age",
    metavar="DURATION",
    help="With --local: how old the latest tick may be; 60s by default.",
)
@json_option
@click.pass_context
def status(ctx: click.Context, local: bool, max_age: str | None, as_json: bool) -> None:
    """Say whether things are firing, and what to mend.

    It exits with 1 if the store cannot be used, no beat is alive, or fires are overdue.
    """
    if max_age is not None and not local:
        raise click.UsageError("--max-age goes with --local.")
    if local:
        is_healthy = _check_host(values.period("--max-age", max_age or 60), as_json)
    else:
        is_healthy = _check_store(as_json)
    ctx.exit(0 if is_healthy else 1)


def _check_host(max_age: timedelta, as_json: bool) -> bool:
    app = current_app()
    seconds = seconds_since_tick(app)
    is_ticking = seconds is not None and seconds <= max_age.total_seconds()
    if as_json:
        print_json({"healthy": is_ticking, "seconds_since_tick": seconds})
    elif seconds is None:
        say(f"No beat of the app {app.main!r} is running on this host.")
    else:
        verdict = "is ticking" if is_ticking else "has stopped ticking"
        say(
            f"This host's beat {verdict}: its last tick was {span(timedelta(seconds=seconds))} ago."
        )
    return is_ticking


def _check_store(as_json: bool) -> bool:
    from celery_taskq_beat.reports.health import status as read_status

    found = read_status(current_app())
    if as_json:
        print_json({"healthy": found.is_healthy, **asdict(found)})
        return found.is_healthy
    if found.problems:
        say("NOT HEALTHY")
    else:
        say(
            f"Healthy, with {counted(len(found.warnings), 'warning')}."
            if found.warnings
            else "Healthy."
        )
    print_bullets("Problems", map(in_shell_words, found.problems))
    print_bullets("Warnings", found.warnings)
    if found.now:
        say()
        print_fields(_figures(found))
    return found.is_healthy


def _figures(found: "Status") -> dict[str, object]:
    now, waiting, workers = found.now, found.waiting, found.workers
    assert now is not None
    beats = [
        f"{beat.id}, up {span(now - beat.started_at, 1)}, seen {relative(beat.seen_at, now)}"
        + (f", declarations {beat.fingerprint[:8]}" if found.fingerprints_differ else "")
        for beat in found.beats
    ]
    reported = workers.last_report_at
    return {
        "Store": f"{found.store.location} (revision {found.store.revision})",
        "Beats": beats or "none alive",
        "Workers": f"last reported {relative(reported, now)}" if reported else "none has reported",
        "Schedules": _listed(
            (found.enabled_schedules, "enabled"),
            (found.disabled_schedules, "disabled"),
            (found.failing_schedules.count, "failing"),
            (found.overdue_schedules.count, "overdue"),
            (waiting.held_schedules, "held for overlap"),
            (waiting.deferred_schedules, "deferred"),
        )
        or "none",
        "One-offs": _listed(
            (found.pending_one_offs, "pending"),
            (found.overdue_one_offs.count, "overdue"),
            (
                waiting.blocked_one_offs,
                f"behind a singleton or cap ({', '.join(waiting.blocked_actors)})",
            ),
            (waiting.postponed_one_offs, "postponed"),
        )
        or "none pending",
        "Backfills": _listed((found.pending_backfills, "pending")),
        "Fires": _listed(
            (found.unsent_fires.count, "unsent"),
            (waiting.postponed_fires, "unreadable"),
            (workers.not_started, "not started"),
            (found.failed_fires, "failed"),
            (found.lost_fires, "lost"),
        )
        or "none failed or lost in the last day",
        "Caps": [f"{actor}: {cap:,}" for actor, cap in found.caps.items()],
    }


def _listed(*counts: tuple[object, str]) -> str:
    return ", ".join(f"{count} {what}" for count, what in counts if count)
