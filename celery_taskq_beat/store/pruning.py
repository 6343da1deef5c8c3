"""Removes old history in small steps."""

from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import Executable, and_, bindparam, exists, or_, select, true

from celery_taskq_beat.model import RESENDABLE, UNFINISHED
from celery_taskq_beat.model.ids import id_floor
from celery_taskq_beat.store import keys, runs
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.engine.queries import delete_among
from celery_taskq_beat.store.tables import fires, schedules, skips

STEP = 1000
_LAST_ID = "g"
_LEAVES_FRESH_FIRES = timedelta(hours=1)


class Pruned(NamedTuple):
    last_id: str
    has_more: bool
    unresolved: list[tuple[str, str]]  # id and actor of each that no worker reported as ended


def prune_fires(link: Link, cutoff: datetime, after_id: str) -> Pruned:
    """Looks at the next old fires."""
    return _prune(link, cutoff, after_id, id_floor(cutoff), keeps_latest=True)


def prune_early_fires(link: Link, cutoff: datetime, now: datetime, after_id: str) -> Pruned:
    """Prunes old fires whose ids lie in the future, because the clock was ahead."""
    after_id = max(after_id, id_floor(now + _LEAVES_FRESH_FIRES))
    return _prune(link, cutoff, after_id, _LAST_ID, keeps_latest=False)


def _prune(
    link: Link, cutoff: datetime, after_id: str, before_id: str, *, keeps_latest: bool
) -> Pruned:
    bound = {"after": after_id, "before": before_id, "cutoff": cutoff}
    rows = link.execute(link.prepared(_old_fires, keeps_latest), bound).all()
    gone = [row for row in rows if row.is_prunable]
    # Without its fire, a key would count as kept for good.
    given_up = [row for row in gone if row.idempotency_key and row.state in RESENDABLE]
    keys.release(link, [(row.idempotency_key, row.id) for row in given_up])
    if ids := [row.id for row in gone]:
        runs.delete_members(link, ids)
        delete_among(link, fires.c.id, ids)
    unresolved = [(row.id, row.actor) for row in gone if row.state in UNFINISHED]
    return Pruned(rows[-1].id if rows else after_id, len(rows) == STEP, unresolved)


def _old_fires(link: Link, keeps_latest: bool) -> Executable:
    later = fires.alias("later")
    latest_id = (
        select(later.c.id)
        .where(later.c.schedule_id == fires.c.schedule_id)
        .order_by(later.c.schedule_id.desc(), later.c.id.desc())
        .limit(1)
        .scalar_subquery()
    )
    is_prunable = and_(
        fires.c.state.not_in(("unsent", "running")),
        or_(fires.c.state != "sent", fires.c.route.is_(None)),  # Beat is still watching over it.
        fires.c.seen_at < bindparam("cutoff"),
        or_(fires.c.unique_until.is_(None), fires.c.unique_until < link.clock()),
        or_(
            fires.c.schedule_id.is_(None),
            fires.c.id < latest_id if keeps_latest else true(),
            ~exists().where(schedules.c.id == fires.c.schedule_id),
        ),
    )
    return (
        select(
            *fires.c["id", "actor", "state", "idempotency_key"], is_prunable.label("is_prunable")
        )
        .where(fires.c.id > bindparam("after"), fires.c.id < bindparam("before"))
        .order_by(fires.c.id)
        .limit(STEP)
        .with_for_update(skip_locked=True, of=fires)
    )


def prune_skips(link: Link, cutoff: datetime) -> bool:
    """Tells whether more may follow."""
    old = select(skips.c.id).where(skips.c.created_at < cutoff).order_by(skips.c.created_at)
    old = old.where(skips.c.slot < cutoff)  # A slot that is skipped ahead of time stays on record.
    ids = link.execute(old.limit(STEP).with_for_update(skip_locked=True)).scalars().all()
    return delete_among(link, skips.c.id, ids) == STEP
