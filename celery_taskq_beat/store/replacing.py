"""The waiting fires whose place a new slot takes under `overlap="cancel_other"`."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy import Executable, and_, select

from celery_taskq_beat.rules.admission import Earlier
from celery_taskq_beat.rules.life_cycle import Transition
from celery_taskq_beat.store.dialects import by_index
from celery_taskq_beat.store.link import Link
from celery_taskq_beat.store.load import blocking_its_schedule, by_schedule
from celery_taskq_beat.store.queries import change_among, rows_among
from celery_taskq_beat.store.tables import fires
from celery_taskq_beat.store.transitions import is_in, move

_REASON = "A later slot took its place (overlap='cancel_other')."


def lock_unfinished(
    link: Link, schedule_ids: Sequence[int], pending_timeout: timedelta
) -> dict[int, list[Earlier]]:
    """By schedule. No worker can start them while the new slot is being admitted."""
    found = defaultdict(list)
    for schedule_id, *fire in rows_among(link, _unfinished, schedule_ids, pending_timeout):
        found[schedule_id].append(Earlier(*fire))
    return found


def _unfinished(link: Link, pending_timeout: timedelta) -> Executable:
    is_replaceable = and_(
        is_in(fires, *Transition.CANCEL.sources),
        fires.c.started_at.is_(None),
        fires.c.source != "backfill",
    )
    is_blocking = blocking_its_schedule(link, pending_timeout)
    query = select(*fires.c["schedule_id", "id", "source"], is_blocking, is_replaceable)
    its_own = link.dialect.among(fires.c.schedule_id, "keys")
    return by_schedule(query).where(its_own, fires.c.finished_at.is_(None)).with_for_update()


def revoke(link: Link, fire_ids: Sequence[str]) -> None:
    change_among(link, _revoke, fire_ids)


def _revoke(link: Link) -> Executable:
    now = link.clock()
    revoked = move(fires, Transition.CANCEL, seen_at=now, finished_at=now, error=_REASON)
    return by_index(revoked, fires).where(link.dialect.among(fires.c.id, "keys"))
