"""Pages of schedules, fires and one-offs. Following them to the end gives each match once."""

from collections import defaultdict
from datetime import datetime
from typing import NamedTuple, get_args

from celery import Celery

from celery_taskq_beat.model import Fire, values
from celery_taskq_beat.model.rows import OneOffRow, ScheduleRow
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import history, one_offs
from celery_taskq_beat.store.history import FireFilter
from celery_taskq_beat.store.one_offs import OneOffFilter, OneOffPlace
from celery_taskq_beat.store.reports import health, listing, overview
from celery_taskq_beat.store.reports.health import MOST, Count
from celery_taskq_beat.store.reports.listing import Order, Position, Wanted, Watermark
from celery_taskq_beat.store.reports.overview import SlotResult

__all__ = ["Position", "SlotResult", "Watermark"]

PAGE_SIZE = 25
OUTCOMES_SHOWN = 10
ERRORS_GROUPED = 500
STATE_FILTERS = tuple(listing.FILTERS)
_MAX_KIND = 120


class ScheduleSummary(NamedTuple):
    row: ScheduleRow  # without its payload
    outcomes: list[SlotResult]  # oldest first


class SchedulePage(NamedTuple):
    schedules: list[ScheduleSummary]
    following: tuple[Position, Watermark] | None  # where the next page starts
    actors: list[str]


class ErrorGroup(NamedTuple):
    actor: str
    kind: str  # how each of its errors starts
    fires: int
    latest_at: datetime
    latest_error: str


class FirePage(NamedTuple):
    fires: list[Fire]
    has_more: bool
    queues: dict[str, str]  # of those that wait for a worker, by id


class OneOffPage(NamedTuple):
    rows: list[OneOffRow]  # without their payloads
    has_more: bool
    total: Count
    last_id: int  # Those that are stored later have higher ids.


def browse(
    app: Celery,
    *,
    text: str | None = None,
    actor: str | None = None,
    tag: str | None = None,
    state: str | None = None,
    finding: str | None = None,
    order: str | None = None,
    after: tuple[Position, Watermark] | None = None,
) -> SchedulePage:
    wanted = Wanted(
        values.optional(values.key, "The search", text),
        values.optional(values.key, "actor", actor),
        values.optional(values.tag, "tag", tag),
        state and values.choice("state", state, STATE_FILTERS),
    )
    chosen: Order = values.choice("order", order or "next", get_args(Order))
    runtime, outcomes = Runtime.of(app), defaultdict(list)
    with runtime.reading() as link:
        if finding:
            kind = values.choice("finding", finding, tuple(health.SCHEDULE_FINDINGS))
            timeout = runtime.settings.pending_timeout
            wanted = wanted._replace(finding=health.concerned(link, kind, timeout))
        position, mark = after or (None, listing.watermark(link, link.now()))
        found = listing.page(link, wanted, chosen, position, mark, PAGE_SIZE + 1)
        rows = [listed.row for listed in found[:PAGE_SIZE]]
        for outcome in overview.recent_outcomes(link, [row.id for row in rows], OUTCOMES_SHOWN):
            outcomes[outcome.schedule_id].append(outcome)
        actors = listing.actors(link)
    return SchedulePage(
        [
            ScheduleSummary(row, sorted(outcomes[row.id], key=lambda o: o.at)[-OUTCOMES_SHOWN:])
            for row in rows
        ],
        (found[PAGE_SIZE - 1].position, mark) if len(found) > PAGE_SIZE else None,
        actors,
    )


def fire_page(app: Celery, wanted: FireFilter, size: int = PAGE_SIZE) -> FirePage:
    with Runtime.of(app).reading() as link:
        found = history.fire_page(link, wanted, None, size + 1)
        return FirePage(found[:size], len(found) > size, overview.queues_of(link, found[:size]))


def error_groups(app: Celery, wanted: FireFilter) -> tuple[list[ErrorGroup], bool]:
    """The latest failures that match, largest group first, and whether there are older ones.

    Errors are alike if they have the same actor, and the same text up to the first colon, which
    for a task's exception is its class.
    """
    with Runtime.of(app).reading() as link:
        failures = overview.errors_of(link, wanted, ERRORS_GROUPED + 1)
    groups: dict[tuple[str, str], ErrorGroup] = {}
    for actor, error, at in failures[:ERRORS_GROUPED]:
        kind = "".join(error.partition("\n")[0].partition(":")[:2])[:_MAX_KIND]
        group = groups.get((actor, kind)) or ErrorGroup(actor, kind, 0, at, error)
        groups[actor, kind] = group._replace(fires=group.fires + 1)
    return sorted(groups.values(), key=lambda it: -it.fires), len(failures) > ERRORS_GROUPED


def one_off_page(app: Celery, wanted: OneOffFilter, after: OneOffPlace | None) -> OneOffPage:
    with Runtime.of(app).reading() as link:
        last_id = one_offs.last_id(link)
        found = one_offs.page(link, wanted, after, limit=PAGE_SIZE + 1)
        has_more = len(found) > PAGE_SIZE
        total = one_offs.count(link, wanted, MOST + 1) if has_more or after else len(found)
    return OneOffPage(found[:PAGE_SIZE], has_more, Count(min(total, MOST), total > MOST), last_id)
