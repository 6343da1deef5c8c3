"""What pages and commands read. No call's cost follows what is stored, unless it says so."""

from collections import defaultdict
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from celery import Celery

from celery_taskq_beat.api.fires import list_fires
from celery_taskq_beat.api.one_offs import ScheduledEntry, list_scheduled
from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.model import Call, Fire, Skip, values
from celery_taskq_beat.model.rows import ScheduleRow
from celery_taskq_beat.reports.health import RECENT
from celery_taskq_beat.rules import edits
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import fires, history, one_offs
from celery_taskq_beat.store.reports import listing, overview
from celery_taskq_beat.store.reports.listing import Position, Wanted
from celery_taskq_beat.store.reports.overview import SlotResult

__all__ = ["Position", "SlotResult"]

PAGE_SIZE = 25
OUTCOMES_SHOWN = 10
SEARCH_REACH = 500
STATE_FILTERS = tuple(listing.FILTERS)
_SHOWN = 5


class ScheduleSummary(NamedTuple):
    row: ScheduleRow  # without its payload
    outcomes: list[SlotResult]  # oldest first


class SchedulePage(NamedTuple):
    now: datetime
    schedules: list[ScheduleSummary]
    following: Position | None  # where the next page starts
    is_complete: bool  # `False` if a quick search may have passed matches over
    actors: list[str]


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


def browse(
    app: Celery,
    *,
    text: str | None = None,
    actor: str | None = None,
    tag: str | None = None,
    state: str | None = None,
    after: Position | None = None,
    thorough: bool = False,
) -> SchedulePage:
    """A page of schedules by next fire. With `thorough`, a search may read every schedule."""
    wanted = Wanted(
        values.optional(values.key, "The search", text),
        values.optional(values.key, "actor", actor),
        values.optional(values.tag, "tag", tag),
        state and values.choice("state", state, STATE_FILTERS),
    )
    outcomes = defaultdict(list)
    with Runtime.of(app).reading() as link:
        now, actors = link.now(), listing.actors(link)
        reach = None if thorough else SEARCH_REACH
        found, is_complete = listing.page(link, wanted, after, PAGE_SIZE + 1, reach, actors)
        rows = found[:PAGE_SIZE]
        for outcome in overview.recent_outcomes(link, [row.id for row in rows], OUTCOMES_SHOWN):
            outcomes[outcome.schedule_id].append(outcome)
    return SchedulePage(
        now,
        [
            ScheduleSummary(row, sorted(outcomes[row.id], key=lambda o: o.at)[-OUTCOMES_SHOWN:])
            for row in rows
        ],
        Position(rows[-1].due_at, rows[-1].id) if len(found) > PAGE_SIZE else None,
        is_complete,
        actors,
    )


def trouble(app: Celery) -> Trouble:
    """A few schedules that have strikes, and the latest fires that failed or were lost."""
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


def key_story(app: Celery, run_key: str) -> KeyStory:
    """The pending one-off with that key, and what became of earlier ones."""
    pending = next(list_scheduled(run_key=run_key, app=app), None)
    fired = list(list_fires(run_key=run_key, limit=PAGE_SIZE, app=app))
    with Runtime.of(app).reading() as link:
        return KeyStory(pending, fired, history.latest_skips(link, PAGE_SIZE, run_key=run_key))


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
