"""Fires whose message is taken to be in the broker: sent and never started, or due for a retry."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Executable, Select, Update, and_, bindparam, or_, select

from celery_taskq_beat.model import SEND_LEASE, FireState
from celery_taskq_beat.rules.healing import Unstarted
from celery_taskq_beat.rules.life_cycle import Transition
from celery_taskq_beat.store.engine.bulk import CHUNK, chunks, update_rows
from celery_taskq_beat.store.engine.dialects import by_index
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.engine.queries import change_among, rows_among
from celery_taskq_beat.store.fires import constant, is_in, move
from celery_taskq_beat.store.tables import fires

Position = tuple[datetime, str]

RETRIES = ""  # in place of a route, since a retry's queue is not on record
PAGE = 2000
_is_watched = and_(
    fires.c.state == constant(FireState.SENT),
    fires.c.route.is_not(None),
    fires.c.started_at.is_(None),
)
_is_retrying = fires.c.state == constant(FireState.RETRYING)


def routes(link: Link) -> list[str]:
    """The routes that have unstarted fires, at the cost of one index probe each."""
    route, has_retries = link.execute(link.prepared(_next_route), {"last": ""}).one()
    found = [RETRIES] if has_retries else []
    while route is not None:
        found.append(route)
        route = link.execute(link.prepared(_next_route), {"last": route}).scalar()
    return found


def _next_route(link: Link) -> Executable:
    following = _by_route(select(fires.c.route)).where(fires.c.route > bindparam("last"))
    overdue = _by_state(select(fires.c.seen_at)).where(fires.c.seen_at < link.clock())
    return select(
        following.order_by(fires.c.route).limit(1).scalar_subquery(),
        overdue.order_by(fires.c.seen_at).limit(1).scalar_subquery(),
    )


def page(
    link: Link, route: str, after: Position | None, before: datetime, holders: Sequence[str]
) -> tuple[list[Unstarted], Position | None]:
    """The oldest that none of `holders` has noted, and where to go on if there are more."""
    bound: dict[str, Any] = {"route": route, "before": before, "holders": list(holders)}
    if after:
        bound["after_first"], bound["after_second"] = after
    statement = link.prepared(_page, route == RETRIES, after is not None)
    found = list(map(Unstarted._make, link.execute(statement, bound)))
    return found, (found[-1].seen_at, found[-1].id) if len(found) == PAGE else None


def _page(link: Link, of_retries: bool, goes_on: bool) -> Executable:
    query, order = select(*fires.c[Unstarted._fields]), (fires.c.seen_at, fires.c.id)
    if of_retries:
        query = _by_state(query)
    else:
        query = _by_route(query).where(fires.c.route == bindparam("route"))
    query = query.where(link.dialect.after(*order)) if goes_on else query
    waiting = query.where(fires.c.seen_at < bindparam("before"), _is_unheld(link))
    return waiting.order_by(*order).limit(PAGE)


def _by_route(query: Select[Any]) -> Select[Any]:
    return by_index(query, fires, "taskq_fires_route").where(_is_watched)


def _by_state(query: Select[Any]) -> Select[Any]:
    return by_index(query, fires, "taskq_fires_state").where(_is_retrying)


def _is_unheld(link: Link) -> ColumnElement[bool]:
    return or_(fires.c.held_by.is_(None), ~link.dialect.among(fires.c.held_by, "holders"))


def unchanged(link: Link, seen: Sequence[Unstarted], holders: Sequence[str]) -> list[Unstarted]:
    """Those that nobody has started, sent again or noted as held since they were read."""
    ids = {row.id for rows in _on_each(link, seen, holders, _unchanged) for row in rows}
    return [fire for fire in seen if fire.id in ids]


def _unchanged(link: Link) -> Executable:
    return select(fires.c.id).where(_is_as_seen(link), fires.c.finished_at.is_(None))


def send_again(link: Link, seen: Sequence[Unstarted], holders: Sequence[str], late: bool) -> int:
    """Puts them back in the outbox, where the first beat to look sends their next copies."""
    return sum(result.rowcount for result in _on_each(link, seen, holders, _send_again, late))


def _send_again(link: Link, late: bool) -> Executable:
    return _back_to_outbox(link, Transition.SEND_AGAIN, late or None).where(_is_as_seen(link))


def lock(link: Link, fire_id: str) -> tuple[Unstarted, FireState] | None:
    """The fire and its state, if it was sent and has never started."""
    query = select(*fires.c[(*Unstarted._fields, "state")]).where(
        fires.c.id == fire_id,
        is_in(fires, *Transition.RESEND.sources),
        fires.c.started_at.is_(None),
        fires.c.resent_as.is_(None),
    )
    row = link.execute(query.with_for_update()).first()
    return (Unstarted(*row[:-1]), row.state) if row else None


def resend(link: Link, fire_id: str, sender: str | None, copy: int, *, late: bool | None) -> None:
    """The same, on request. A `sender` takes the lease on that copy. `late=None` leaves it be."""
    update = _back_to_outbox(link, Transition.RESEND, late)
    if sender:
        update = update.values(sender=sender, copy=copy, seen_at=link.clock())
    link.execute(update.where(fires.c.id == fire_id))


def resend_all(link: Link, fire_ids: Sequence[str], *, late: bool) -> None:
    """The same for many, which a beat then sends."""
    change_among(link, _resend_all, fire_ids, late)


def _resend_all(link: Link, late: bool) -> Executable:
    chosen = link.dialect.among(fires.c.id, "keys")
    return _back_to_outbox(link, Transition.RESEND, late).where(chosen)


def _back_to_outbox(link: Link, transition: Transition, late: bool | None) -> Update:
    """A `late` fire is admitted anew by the worker that gets it."""
    changes: dict[str, Any] = dict.fromkeys(("sender", "held_by", "finished_at", "error"))
    changes |= {"seen_at": link.clock(-SEND_LEASE), "late": fires.c.late if late is None else late}
    return by_index(move(fires, transition, **changes), fires).where(fires.c.started_at.is_(None))


def mark_lost(link: Link, seen: Sequence[Unstarted], holders: Sequence[str], reason: str) -> int:
    return sum(result.rowcount for result in _on_each(link, seen, holders, _mark_lost, reason))


def _mark_lost(link: Link, reason: str) -> Executable:
    now = link.clock()
    lost = move(fires, Transition.VANISH, seen_at=now, finished_at=now, error=reason, late=True)
    lost = lost.values(attempt=None)  # No run was cut off, so the message may still run.
    return by_index(lost, fires).where(_is_as_seen(link))


def _on_each(
    link: Link, seen: Sequence[Unstarted], holders: Sequence[str], build: Any, *arguments: Any
) -> list[Any]:
    return [
        link.execute(
            link.prepared(build, *arguments),
            {
                "keys": [fire.id for fire in part],
                "latest": max(fire.seen_at for fire in part),
                "holders": list(holders),
            },
        )
        for part in chunks(seen)
    ]


def _is_as_seen(link: Link) -> ColumnElement[bool]:
    """Any start or further copy has moved `seen_at` on."""
    chosen = link.dialect.among(fires.c.id, "keys")
    return and_(chosen, fires.c.seen_at <= bindparam("latest"), _is_unheld(link))


def stop_watching(link: Link, fire_ids: Sequence[str]) -> None:
    """The fires stay `sent`, but beat no longer checks whether their messages are lost."""
    update_rows(link, fires, ("id", "route"), [(fire_id, None) for fire_id in fire_ids])


def stop_watching_route(link: Link, route: str) -> bool:
    """Takes one step, and tells whether more may follow."""
    query = _by_route(select(fires.c.id)).where(fires.c.route == route).order_by(fires.c.seen_at)
    ids = link.execute(query.limit(CHUNK).with_for_update(skip_locked=True)).scalars().all()
    stop_watching(link, ids)
    return len(ids) == CHUNK


def first_sends(link: Link, fire_ids: Sequence[str]) -> dict[str, datetime]:
    """When the broker first confirmed each of those that it ever has."""
    return dict(rows_among(link, _first_sends, fire_ids))


def _first_sends(link: Link) -> Executable:
    query = select(fires.c.id, fires.c.sent_at).where(fires.c.sent_at.is_not(None))
    return query.where(link.dialect.among(fires.c.id, "keys"))
