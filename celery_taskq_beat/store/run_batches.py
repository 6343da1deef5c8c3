"""The usual starts and ends of many fires, in one statement."""

import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from sqlalchemy import ColumnElement, Executable, Integer, Text, bindparam, case, cast, func, select
from sqlalchemy import literal_column as sql
from sqlalchemy.dialects.postgresql import JSONB

from celery_taskq_beat.rules.attempts import Entry
from celery_taskq_beat.rules.life_cycle import ENDED, RUNNING, SENT, UNSENT, Transition
from celery_taskq_beat.rules.runs import ENDINGS, safely_within
from celery_taskq_beat.store.dialects import by_index
from celery_taskq_beat.store.link import Link
from celery_taskq_beat.store.tables import fires
from celery_taskq_beat.store.transitions import constant, is_in

_STATES = {
    ending: transition.target
    for ending, transition in ENDINGS.items()
    if transition.target in ENDED and ending != "replaced"
}


def apply(link: Link, entries: Sequence[Entry], worker: str, timeout: timedelta) -> set[str]:
    """Starts lone tasks that nobody has claimed, and ends those that run. Returns their tokens.

    It is a shortcut: it takes only what `rules.runs.judge` would grant, and refuses nothing.
    """
    given: dict[str, tuple[str, str, int, str]] = {}
    for attempt, outcome in entries:
        if attempt.member or attempt.fire_id in given:
            continue
        if outcome is None and not attempt.turn:
            given[attempt.fire_id] = (Transition.START.target, attempt.token, attempt.copy, "")
        elif outcome and outcome.ending in _STATES and not outcome.finished_at:
            state = _STATES[outcome.ending]
            given[attempt.fire_id] = (state, attempt.token, attempt.copy, outcome.error or "")
    if entries and not given:
        return set()
    bound = {"keys": list(given), "given": json.dumps(given), "name_of_worker": worker}
    result = link.execute(link.prepared(_apply, timeout), bound)
    if link.dialect.has_returning:
        return set(result.scalars().all())
    # With fewer, the caller's slower way tells which, and does no harm to the others.
    return {row[1] for row in given.values()} if result.rowcount == len(given) else set()


def _apply(link: Link, pending_timeout: timedelta) -> Executable:
    run, now = fires.c, link.clock()
    state, token, copy, error = (_given(link, position) for position in range(4))
    starts = state == constant(RUNNING)
    is_pending = is_in(fires, SENT) & (run.seen_at > link.clock(-safely_within(pending_timeout)))
    is_unclaimed = run.winning_copy.is_(None) & (is_in(fires, UNSENT) | is_pending)
    is_held = is_in(fires, RUNNING) & (run.attempt == token)
    update = (
        by_index(fires.update(), fires)
        .where(_chosen(link), run.ends_reached.is_(None), ~run.late)
        .execution_options(binds_only_text=True)
        .where(case((starts, is_unclaimed), else_=is_held))
        .values(
            state=state,
            seen_at=now,
            started_at=func.coalesce(run.started_at, now),
            sent_at=func.coalesce(run.sent_at, now),  # It may have outrun beat's record.
            finished_at=case((~starts, now)),
            winning_copy=cast(copy, Integer),
            attempt=token,
            worker=bindparam("name_of_worker"),
            error=func.nullif(error, sql("''")),
        )
    )
    return update.returning(run.attempt) if link.dialect.has_returning else update


def _chosen(link: Link) -> ColumnElement[bool]:
    chosen = link.dialect.among(fires.c.id, "keys")
    if not link.dialect.has_arrays:
        return chosen
    # Waiting for one row while holding others could deadlock with beat's own batch.
    free = select(fires.c.id).where(chosen).with_for_update(skip_locked=True).correlate(None)
    return fires.c.id == func.any(func.array(free.scalar_subquery()))


def _given(link: Link, position: int) -> ColumnElement[Any]:
    """That item of the row's own entry, as text."""
    given, key = bindparam("given", type_=Text), fires.c.id
    if link.dialect.name == "postgresql":
        entry = cast(given, JSONB).op("->")(key)
        return entry.op("->>", return_type=Text)(sql(str(position)))
    item = func.json_extract(given, sql("'$.\"'", Text) + key + sql(f"'\"[{position}]'", Text))
    return func.json_unquote(item) if link.dialect.name == "mysql" else item
