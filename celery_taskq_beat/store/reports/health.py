"""What `status` reads. Each query follows an index, and stops after `MOST` matches."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, and_, func, literal_column, or_, select

from celery_taskq_beat.model import FireState
from celery_taskq_beat.model.rows import Identity
from celery_taskq_beat.store.blocking import has_blocking_fire
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.tables import backfills, fires, once, schedules

MOST = 1000
_EXAMPLES = 3
_REPORTED = ("running", "retrying", "succeeded", "failed", "expired")
_REPORTS_READ = 50


@dataclass(frozen=True)
class Count:
    value: int = 0
    is_more: bool = False  # counting stopped here

    def __bool__(self) -> bool:
        return self.value > 0

    def __str__(self) -> str:
        return f"{self.value:,}{'+' if self.is_more else ''}"


class Matches(NamedTuple):
    total: Count
    first: Any  # the least value, by default of the index's column


def _find(link: Link, indexed: Any, *conditions: Any, least: Any = None) -> Matches:
    """Counts up to `MOST` rows. Without the ORDER BY, a planner might scan the table."""
    value = (indexed if least is None else least).label("value")
    rows = select(value).where(*conditions).order_by(indexed).limit(MOST + 1)
    number, first = link.execute(select(func.count(), func.min(rows.subquery().c.value))).one()
    return Matches(Count(min(number, MOST), number > MOST), first)


def enabled_schedules(link: Link) -> Count:
    return _find(link, schedules.c.due_at, schedules.c.due_at.is_not(None)).total


def disabled_schedules(link: Link) -> Count:
    disabled_by = schedules.c.disabled_by
    return _find(link, disabled_by, disabled_by.is_not(None), ~schedules.c.retired).total


def auto_disabled_schedules(link: Link) -> tuple[Count, list[Identity]]:
    disabled_by = schedules.c.disabled_by
    return _with_examples(link, disabled_by, disabled_by == "auto", ~schedules.c.retired)


def failing_schedules(link: Link) -> tuple[Count, list[Identity]]:
    """Those that have strikes and are still being tried."""
    strikes = schedules.c.consecutive_failures
    has_strikes = strikes > literal_column("0")  # A parameter would not match the partial index.
    is_enabled = func.coalesce(schedules.c.disabled_by, "") == ""  # and this matches no index
    return _with_examples(link, strikes, has_strikes, is_enabled, ~schedules.c.retired)


def overdue_schedules(
    link: Link, cutoff: datetime, pending_timeout: timedelta
) -> tuple[Matches, list[Identity]]:
    is_overdue = (
        schedules.c.due_at <= cutoff,
        ~_is_held(link, cutoff, pending_timeout),
        or_(schedules.c.deferred_at.is_(None), schedules.c.deferred_at <= cutoff),
    )
    found = _find(link, schedules.c.due_at, *is_overdue)
    return found, _examples(link, schedules.c.due_at, *is_overdue) if found.total else []


def held_schedules(link: Link, cutoff: datetime, pending_timeout: timedelta) -> Count:
    due_at = schedules.c.due_at
    return _find(link, due_at, due_at <= cutoff, _is_held(link, cutoff, pending_timeout)).total


def deferred_schedules(link: Link, cutoff: datetime) -> Count:
    due_at = schedules.c.due_at
    return _find(link, due_at, due_at <= cutoff, schedules.c.deferred_at > cutoff).total


def is_held(link: Link, schedule_id: int, cutoff: datetime, pending_timeout: timedelta) -> bool:
    chosen = schedules.c.id == schedule_id, _is_held(link, cutoff, pending_timeout)
    return link.execute(select(schedules.c.id).where(*chosen)).first() is not None


def _is_held(link: Link, cutoff: datetime, pending_timeout: timedelta) -> ColumnElement[bool]:
    """The schedule waits for an unfinished fire, or for one that has only just ended."""
    its_own = fires.c.schedule_id == schedules.c.id
    newest_first = (fires.c.schedule_id.desc(), fires.c.id.desc())
    latest = select(fires.c.seen_at).where(its_own).order_by(*newest_first).limit(1)
    return and_(
        schedules.c.held,
        or_(
            has_blocking_fire(link, pending_timeout),
            func.coalesce(latest.scalar_subquery(), cutoff) > cutoff,
        ),
    )


def _with_examples(link: Link, indexed: Any, *conditions: Any) -> tuple[Count, list[Identity]]:
    total = _find(link, indexed, *conditions).total
    return total, _examples(link, indexed, *conditions) if total else []


def _examples(link: Link, indexed: Any, *conditions: Any) -> list[Identity]:
    query = select(schedules.c.actor, schedules.c.name).where(*conditions).order_by(indexed)
    return [(actor, name) for actor, name in link.execute(query.limit(_EXAMPLES))]


def pending_backfills(link: Link) -> Count:
    return _find(link, backfills.c.id).total


def pending_one_offs(link: Link) -> Count:
    return _find(link, once.c.due_at).total


def late_one_offs(link: Link, cutoff: datetime, without_actors: Collection[str]) -> Matches:
    due_at = once.c.due_at
    return _find(link, due_at, due_at <= cutoff, once.c.actor.not_in(without_actors))


def late_one_off_actors(link: Link, cutoff: datetime, without_actors: Collection[str]) -> set[str]:
    """The actors of the one-offs that `late_one_offs` counts."""
    late = select(once.c.actor).where(once.c.due_at <= cutoff, once.c.actor.not_in(without_actors))
    oldest = late.order_by(once.c.due_at).limit(MOST + 1).subquery()
    return set(link.execute(select(oldest.c.actor).distinct()).scalars())


def blocked_one_offs(link: Link, cutoff: datetime, actors: Collection[str]) -> Count:
    is_theirs = once.c.actor.in_(actors).is_(True)  # Its index has future rows too.
    return _find(link, once.c.due_at, once.c.due_at <= cutoff, is_theirs).total


def postponed_one_offs(link: Link, cutoff: datetime, latest_retry: datetime) -> Count:
    due_at = once.c.due_at
    is_retried = (due_at > cutoff, due_at <= latest_retry, once.c.error.is_not(None))
    return _find(link, due_at, *is_retried).total


def has_moved(link: Link, actor: str, since: datetime) -> bool:
    """Whether a fire of the actor has been sent, started or ended lately."""
    states = [state for state in FireState if state != "unsent"]
    query = select(fires.c.id).where(
        fires.c.actor == actor,
        fires.c.state.in_(states),
        fires.c.seen_at > since,
        or_(fires.c.state != "running", fires.c.started_at > since),
    )
    return link.execute(query.limit(1)).first() is not None


def unsent_fires(link: Link, cutoff: datetime) -> Matches:
    """`first` is when the oldest was made, which a new lease does not change."""
    unsent = (fires.c.state == "unsent", fires.c.error.is_(None), fires.c.created_at <= cutoff)
    return _find(link, fires.c.seen_at, *unsent, least=fires.c.created_at)


def postponed_fires(link: Link) -> Count:
    return _find(link, fires.c.seen_at, fires.c.state == "unsent", fires.c.error.is_not(None)).total


def fires_in(link: Link, state: str, since: datetime, until: datetime) -> Count:
    """Those that entered the state in that time, and have not been resent."""
    seen_at = fires.c.seen_at
    within = (seen_at > since, seen_at <= until)
    return _find(link, seen_at, fires.c.state == state, *within, fires.c.resent_as.is_(None)).total


def is_not_started(link: Link, fire_id: str, cutoff: datetime) -> bool:
    """Still only sent, though it could have started by the cutoff: an `eta` counts."""
    query = select(fires.c.state, fires.c.seen_at).where(fires.c.id == fire_id)
    return any(state == "sent" and since <= cutoff for state, since in link.execute(query))


def last_worker_report(link: Link, now: datetime) -> datetime | None:
    def latest(state: str) -> Any:
        # Beat fails fires too, and a running canvas holds its lease ahead.
        rows = select(fires.c.seen_at, fires.c.worker).where(
            fires.c.state == state, fires.c.seen_at <= now
        )
        newest = rows.order_by(fires.c.seen_at.desc()).limit(_REPORTS_READ).subquery()
        by_workers = select(func.max(newest.c.seen_at)).where(newest.c.worker.is_not(None))
        return by_workers.scalar_subquery()

    times = link.execute(select(*map(latest, _REPORTED))).one()
    return max(filter(None, times), default=None)
