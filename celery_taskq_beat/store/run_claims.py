"""Records the start and the end of attempts."""

from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, Executable, Integer, Table, and_, bindparam, func, or_, select

from celery_taskq_beat.rules import runs as rules
from celery_taskq_beat.rules.attempts import Attempt, Outcome
from celery_taskq_beat.rules.life_cycle import ENDED
from celery_taskq_beat.rules.runs import Case, Run
from celery_taskq_beat.store.link import Link
from celery_taskq_beat.store.run_tables import members
from celery_taskq_beat.store.runs import fire_id_in, is_open, table_of
from celery_taskq_beat.store.tables import fires

_NOW = object()  # as a column's new value: the database's clock
_FIRE_FACTS = Case._fields[3:]


def take(link: Link, attempt: Attempt, worker: str, pending_timeout: timedelta) -> bool:
    """The usual start of a lone task or of its retry, in one statement. If not, `examine`."""
    given = {
        "fire": attempt.fire_id,
        "token": attempt.token,
        "name_of_worker": worker,
        "number_of_copy": attempt.copy,
        "number_of_retry": attempt.retries,
    }
    statement = link.prepared(_take, rules.safely_within(pending_timeout))
    return link.execute(statement, given).rowcount == 1


def examine(link: Link, attempt: Attempt) -> Case | None:
    """Locks the fire, which also stands for its members, and reads it."""
    row = link.execute(link.prepared(_lock_fire), {"fire": attempt.fire_id}).first()
    if row is None:
        return None
    fire = Run._make(row[: len(Run._fields)])
    own: Run | None = fire
    if attempt.member:
        found = link.execute(link.prepared(_read_member), _key(attempt, members)).first()
        own = Run._make(found) if found else None
    return Case(link.now(), fire, own, *row[len(Run._fields) :])


def begin(
    link: Link,
    attempt: Attempt,
    case: Case,
    worker: str,
    pending_timeout: timedelta,
    started_at: datetime | None,
) -> None:
    running = {"state": "running", "finished_at": None, "error": None, "late": False}
    running |= {"attempt": attempt.token, "worker": worker}
    if case.fire.state == "unsent":
        _change(link, attempt, fires, sent_at=started_at or case.now)
    first_start = (case.own and case.own.started_at) or started_at
    _write_own(link, attempt, case, **running, seen_at=case.now, started_at=first_start)
    if _steers_canvas(attempt, case):
        _change(
            link,
            attempt,
            fires,
            **running,
            seen_at=_next_lease(attempt, case, case.now, pending_timeout),
            started_at=case.fire.started_at or started_at,
            retries=max(case.fire.retries, attempt.retries),
            ends_reached=case.ends_reached or 0,
        )


def hold_back(link: Link, attempt: Attempt, case: Case) -> None:
    """A late fire blocks newcomers while it waits, so that it is not starved."""
    state = "sent" if case.fire.state == "sent" else "retrying"
    _change(link, attempt, fires, state=state, seen_at=case.now, finished_at=None, late=True)


def revoke(link: Link, attempt: Attempt, case: Case, reason: str) -> None:
    revoked = {"state": "revoked", "error": reason, "late": False}
    now = {"seen_at": case.now, "finished_at": case.now}
    if attempt.member and not case.fire.is_cancelled:
        _change(link, attempt, fires, **revoked, **now, attempt=None)
    _write_own(link, attempt, case, **revoked, **now, attempt=attempt.token)


def end(link: Link, attempt: Attempt, outcome: Outcome, pending_timeout: timedelta) -> bool:
    """Ends the attempt's own row in one statement, if the row is still this attempt's."""
    state, at = rules.state_after(outcome), outcome.finished_at or _NOW
    changes = {"state": state, "error": outcome.error, "seen_at": at, "finished_at": at}
    if state == "retrying":
        retries = attempt.retries + (outcome.ending == "retrying")
        changes |= {"retries": retries, "seen_at": outcome.resume_at or at, "finished_at": None}
    elif outcome.ending == "replaced" and not attempt.member:
        lease = rules.canvas_lease(outcome.resume_at or link.now(), pending_timeout)
        changes |= {"state": "running", "seen_at": lease, "finished_at": None, "ends_reached": 0}
    if state != "retrying":  # The retry of a run that was once taken for lost is admitted anew.
        changes["late"] = False
    return _change(link, attempt, table_of(attempt), True, **changes)


def advance_canvas(
    link: Link, attempt: Attempt, case: Case, outcome: Outcome, pending_timeout: timedelta
) -> None:
    """Carries a member's end over to its fire. A lost member is left to `mark_lost`."""
    member, state = attempt.member, rules.state_after(outcome)
    if not member or not _steers_canvas(attempt, case) or state == "lost":
        return
    is_an_end = outcome.ending == "ignored" or (outcome.ending == "succeeded" and member.is_last)
    reached = (case.ends_reached or 0) + is_an_end
    changes: dict[str, Any] = {"ends_reached": reached}
    if reached >= member.ends or state in ("failed", "revoked", "expired"):
        at = outcome.finished_at or case.now
        changes |= {"state": state, "error": outcome.error, "seen_at": at, "finished_at": at}
        changes |= {"late": False}
    elif case.fire.state == "running":
        since = outcome.resume_at or case.now
        changes["seen_at"] = _next_lease(attempt, case, since, pending_timeout)
    _change(link, attempt, fires, **changes)


def _steers_canvas(attempt: Attempt, case: Case) -> bool:
    member = attempt.member
    return member is not None and not member.is_poller and case.fire.state not in ENDED


def _next_lease(attempt: Attempt, case: Case, since: datetime, timeout: timedelta) -> datetime:
    pause = timedelta(seconds=attempt.member.pause if attempt.member else 0)
    lease = rules.canvas_lease(since + pause, timeout)
    is_held = case.fire.state == "running" and case.ends_reached is not None
    return max(lease, case.fire.seen_at) if is_held else lease


def _write_own(link: Link, attempt: Attempt, case: Case, /, **changes: Any) -> None:
    changes |= {"winning_copy": attempt.copy, "retries": attempt.retries}
    if attempt.member and case.own is None:
        row = {"fire_id": attempt.fire_id, "id": attempt.member.id, **changes}
        link.execute(link.prepared(_insert_member), row)
    else:
        _change(link, attempt, table_of(attempt), **changes)


def _change(
    link: Link, attempt: Attempt, table: Table, if_held: bool = False, /, **changes: Any
) -> bool:
    clocked = tuple(name for name, value in changes.items() if value is _NOW)
    bound = {f"new_{name}": value for name, value in changes.items() if value is not _NOW}
    statement = link.prepared(_update, table, tuple(changes), clocked, if_held)
    return (
        link.execute(statement, bound | _key(attempt, table) | {"token": attempt.token}).rowcount
        == 1
    )


def _key(attempt: Attempt, table: Table) -> dict[str, Any]:
    if table is members and attempt.member:
        return {"fire": attempt.fire_id, "member": attempt.member.id}
    return {"fire": attempt.fire_id}


def _is_row(table: Table) -> ColumnElement[bool]:
    of_fire = fire_id_in(table) == bindparam("fire")
    return of_fire & (members.c.id == bindparam("member")) if table is members else of_fire


def _update(
    link: Link, table: Table, names: tuple[str, ...], clocked: tuple[str, ...], if_held: bool
) -> Executable:
    values: dict[str, Any] = {
        name: link.clock() if name in clocked else bindparam(f"new_{name}") for name in names
    }
    update = table.update().where(_is_row(table)).values(values)
    if if_held:
        return update.where(table.c.attempt == bindparam("token"), is_open(table))
    return update


def _take(link: Link, within: timedelta) -> Executable:
    run = fires.c
    copy, retries = (bindparam(n, type_=Integer) for n in ("number_of_copy", "number_of_retry"))
    is_pending = and_(run.seen_at > link.clock(-within), ~run.late)
    is_first = or_(run.state == "unsent", and_(run.state == "sent", is_pending))
    is_next = and_(
        run.winning_copy == copy,
        run.attempt != bindparam("token"),
        or_(
            and_(run.state == "running", run.retries < retries, ~run.late),
            and_(run.state == "retrying", run.retries <= retries, is_pending),
        ),
    )
    return (
        fires.update()
        .where(_is_row(fires), run.ends_reached.is_(None))
        .where(or_(and_(run.winning_copy.is_(None), is_first), is_next))
        .values(
            state="running",
            seen_at=link.clock(),
            started_at=func.coalesce(run.started_at, link.clock()),
            sent_at=func.coalesce(run.sent_at, link.clock()),  # It may have outrun the settle.
            winning_copy=copy,
            retries=retries,
            attempt=bindparam("token"),
            worker=bindparam("name_of_worker"),
            error=None,
        )
    )


def _lock_fire(_link: Link) -> Executable:
    columns = (fires.c[name] for name in (*Run._fields, *_FIRE_FACTS))
    return select(*columns).where(_is_row(fires)).with_for_update()


def _read_member(_link: Link) -> Executable:
    return select(*(members.c[name] for name in Run._fields)).where(_is_row(members))


def _insert_member(_link: Link) -> Executable:
    return members.insert()
