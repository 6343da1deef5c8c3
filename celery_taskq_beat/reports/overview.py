"""What pages and commands read. No call's cost follows what is stored, unless it says so."""

from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from celery import Celery

from celery_taskq_beat.api.fires import list_fires
from celery_taskq_beat.api.one_offs import ScheduledEntry, list_scheduled
from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.model import Call, Fire, Skip
from celery_taskq_beat.model.rows import ScheduleRow
from celery_taskq_beat.reports.health import RECENT
from celery_taskq_beat.rules import edits
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import fires, history, one_offs
from celery_taskq_beat.store.reports import listing, overview

_KEY_HISTORY = 25
_SHOWN = 5


class Trouble(NamedTuple):
    schedules: list[ScheduleRow]
    failures: list[Fire]


class KeyStory(NamedTuple):
    pending: ScheduledEntry | None
    fires: list[Fire]
    skips: list[Skip]


def store_time(app: Celery) -> datetime:
    with Runtime.of(app).reading() as link:
        return link.now()


def trouble(app: Celery) -> Trouble:
    """A few schedules that are failing, and the latest fires that failed or were lost."""
    with Runtime.of(app).reading() as link:
        return Trouble(
            listing.failing(link, _SHOWN), overview.latest_failures(link, RECENT, _SHOWN)
        )


def slot_to_unskip(app: Celery, row: ScheduleRow) -> datetime | None:
    """The slot that `unskip` would give back."""
    with Runtime.of(app).reading() as link, suppress(InvalidInput):  # Its timing may be damaged.
        now = link.now()
        return edits.last_skipped(row, history.operators_skips(link, row.id, now), now)
    return None


def queues_of(app: Celery, listed: list[Fire]) -> dict[str, str]:
    with Runtime.of(app).reading() as link:
        return overview.queues_of(link, listed)


def resent_from(app: Celery, fire: Fire) -> str | None:
    """The id of the fire that this one follows. Its cost grows with that actor's failures."""
    with Runtime.of(app).reading() as link:
        return overview.resent_from(link, fire) if fire.source in ("manual", "call") else None


def key_story(app: Celery, run_key: str) -> KeyStory:
    """The pending one-off with that key, and what became of earlier ones."""
    pending = next(list_scheduled(run_key=run_key, app=app), None)
    fired = list(list_fires(run_key=run_key, limit=_KEY_HISTORY, app=app))
    with Runtime.of(app).reading() as link:
        return KeyStory(pending, fired, history.latest_skips(link, _KEY_HISTORY, run_key=run_key))


def call_of_fire(app: Celery, fire_id: str) -> Call | None:
    runtime = Runtime.of(app)
    with runtime.reading() as link:
        found = fires.read(link, fire_id, lock=False)
    if found is None or found[0].payload is None:
        return None
    return runtime.codec.decode(found[0].actor, found[0].payload)


def call_of_one_off(app: Celery, run_key: str) -> Call | None:
    runtime = Runtime.of(app)
    with runtime.reading() as link:
        rows = one_offs.page(link, one_offs.OneOffFilter(run_key=run_key), None, with_payload=True)
    return runtime.codec.decode(rows[0].actor, rows[0].payload) if rows else None
