"""Records the start and the end of one attempt, under its fire's lock."""

from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, Executable, Table, bindparam, select

from celery_taskq_beat.rules import runs as rules
from celery_taskq_beat.rules.attempts import Attempt, Outcome, route_in
from celery_taskq_beat.rules.life_cycle import ENDED, Transition
from celery_taskq_beat.rules.runs import ENDINGS, Case, Run
from celery_taskq_beat.store.link import Link
from celery_taskq_beat.store.run_tables import members
from celery_taskq_beat.store.runs import fire_id_in, is_open, table_of
from celery_taskq_beat.store.tables import fires
from celery_taskq_beat.store.transitions import move

_FIRE_FACTS = Case._fields[3:]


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
    running: dict[str, Any] = {"finished_at": None, "error": None, "late": False}
    running |= {"attempt": attempt.token, "worker": worker}
    if case.fire.state == "unsent":
        _change(link, attempt, fires, None, sent_at=started_at or case.now)
    if case.own:
        _remember_route(link, attempt, case.own, case.now)
    times = {"seen_at": case.now, "started_at": (case.own and case.own.started_at) or started_at}
    _write_own(link, attempt, case, Transition.START, **running, **times)
    if _steers_canvas(attempt, case):
        _change(
            link,
            attempt,
            fires,
            Transition.START,
            **running,
            seen_at=_next_lease(attempt, case, case.now, pending_timeout),
            started_at=case.fire.started_at or started_at,
            retries=max(case.fire.retries, attempt.turn),
            ends_reached=case.ends_reached or 0,
        )


def hold_back(link: Link, attempt: Attempt, case: Case) -> None:
    """A late fire blocks newcomers while it waits, so that it is not starved."""
    transition = Transition.QUEUE if case.fire.state == "sent" else Transition.REQUEUE
    _change(link, attempt, fires, transition, seen_at=case.now, finished_at=None, late=True)


def revoke(link: Link, attempt: Attempt, case: Case, reason: str) -> None:
    revoked = {"error": reason, "late": False, "seen_at": case.now, "finished_at": case.now}
    if attempt.member and not case.fire.is_cancelled:
        _change(link, attempt, fires, Transition.TURN_AWAY, **revoked, attempt=None)
    _write_own(link, attempt, case, Transition.TURN_AWAY, **revoked, attempt=attempt.token)


def end(
    link: Link, attempt: Attempt, case: Case, outcome: Outcome, pending_timeout: timedelta
) -> None:
    """Ends the attempt's own row, if that is still this attempt's, and moves its canvas on."""
    transition, at = ENDINGS[outcome.ending], outcome.finished_at or case.now
    changes: dict[str, Any] = {"error": outcome.error, "late": False}
    changes |= {"seen_at": at, "finished_at": at}
    is_first_claim = not (attempt.member or attempt.turn) and case.fire.state == "running"
    if outcome.ending == "unused" and is_first_claim and case.fire.started_at == case.fire.seen_at:
        transition = Transition.GIVE_BACK
        changes |= dict.fromkeys(("started_at", "finished_at", "winning_copy", "attempt", "worker"))
    elif transition is Transition.RETRY:
        turn = attempt.turn + (outcome.ending == "retrying")
        changes |= {"retries": turn, "seen_at": outcome.resume_at or at, "finished_at": None}
        del changes["late"]  # The retry of a run that was once taken for lost is admitted anew.
    elif outcome.ending == "replaced" and not attempt.member:
        transition = Transition.RENEW
        lease = rules.canvas_lease(outcome.resume_at or case.now, pending_timeout)
        changes |= {"seen_at": lease, "finished_at": None, "ends_reached": 0}
    _change(link, attempt, table_of(attempt), transition, True, **changes)
    _advance_canvas(link, attempt, case, outcome, pending_timeout)


def _advance_canvas(
    link: Link, attempt: Attempt, case: Case, outcome: Outcome, pending_timeout: timedelta
) -> None:
    """Carries a member's end over to its fire. A lost member is left to `mark_lost`."""
    member = attempt.member
    if not member or not _steers_canvas(attempt, case) or outcome.ending == "lost":
        return
    is_an_end = outcome.ending == "ignored" or (outcome.ending == "succeeded" and member.is_last)
    reached = (case.ends_reached or 0) + is_an_end
    changes: dict[str, Any] = {"ends_reached": reached}
    transition = None
    if reached >= member.ends or outcome.ending in ("failed", "revoked", "expired"):
        transition, at = ENDINGS[outcome.ending], outcome.finished_at or case.now
        changes |= {"error": outcome.error, "seen_at": at, "finished_at": at, "late": False}
    elif case.fire.state == "running":
        since = outcome.resume_at or case.now
        changes["seen_at"] = _next_lease(attempt, case, since, pending_timeout)
    _change(link, attempt, fires, transition, **changes)


def _remember_route(link: Link, attempt: Attempt, run: Run, now: datetime) -> None:
    """As the row moves to a later turn, the earlier one gets a row that drops its redeliveries."""
    route, turn = earlier = route_in(run.attempt)
    if route and turn < attempt.turn and route_in(attempt.token)[0]:
        aside = attempt.aside(earlier).member
        assert aside is not None
        row = {"fire_id": attempt.fire_id, "id": aside.id, "state": "succeeded", "seen_at": now}
        link.execute(link.dialect.upsert(members, ["fire_id", "id"]), row | {"retries": turn})


def _steers_canvas(attempt: Attempt, case: Case) -> bool:
    member = attempt.member
    return member is not None and not member.is_aside and case.fire.state not in ENDED


def _next_lease(attempt: Attempt, case: Case, since: datetime, timeout: timedelta) -> datetime:
    pause = timedelta(seconds=attempt.member.pause if attempt.member else 0)
    lease = rules.canvas_lease(since + pause, timeout)
    is_held = case.fire.state == "running" and case.ends_reached is not None
    return max(lease, case.fire.seen_at) if is_held else lease


def _write_own(
    link: Link, attempt: Attempt, case: Case, transition: Transition, /, **changes: Any
) -> None:
    changes |= {"winning_copy": attempt.copy, "retries": attempt.turn}
    if attempt.member and case.own is None:
        row = {"fire_id": attempt.fire_id, "id": attempt.member.id, "state": transition.target}
        link.execute(link.prepared(_insert_member), row | changes)
    else:
        _change(link, attempt, table_of(attempt), transition, **changes)


def _change(
    link: Link,
    attempt: Attempt,
    table: Table,
    transition: Transition | None,
    if_held: bool = False,
    /,
    **changes: Any,
) -> None:
    bound = {f"new_{name}": value for name, value in changes.items()}
    statement = link.prepared(_update, table, transition, tuple(changes), if_held)
    link.execute(statement, bound | _key(attempt, table) | {"token": attempt.token})


def _key(attempt: Attempt, table: Table) -> dict[str, Any]:
    if table is members and attempt.member:
        return {"fire": attempt.fire_id, "member": attempt.member.id}
    return {"fire": attempt.fire_id}


def _is_row(table: Table) -> ColumnElement[bool]:
    of_fire = fire_id_in(table) == bindparam("fire")
    return of_fire & (members.c.id == bindparam("member")) if table is members else of_fire


def _update(
    _link: Link, table: Table, transition: Transition | None, names: tuple[str, ...], if_held: bool
) -> Executable:
    update = move(table, transition) if transition else table.update()
    update = update.where(_is_row(table)).values({name: bindparam(f"new_{name}") for name in names})
    if if_held:
        return update.where(table.c.attempt == bindparam("token"), is_open(table))
    return update


def _lock_fire(_link: Link) -> Executable:
    columns = (fires.c[name] for name in (*Run._fields, *_FIRE_FACTS))
    return select(*columns).where(_is_row(fires)).with_for_update()


def _read_member(_link: Link) -> Executable:
    return select(*(members.c[name] for name in Run._fields)).where(_is_row(members))


def _insert_member(_link: Link) -> Executable:
    return members.insert()
