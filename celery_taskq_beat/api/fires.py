"""History, and sending a fire anew."""

import time
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from typing import Any, get_args

from celery import Celery

from celery_taskq_beat.api import on_demand
from celery_taskq_beat.errors import InvalidInput, NotFound, quoted
from celery_taskq_beat.fires.calls import app_of, name_of
from celery_taskq_beat.model import (
    RESENDABLE,
    Call,
    Fire,
    FireState,
    NewFire,
    Outgoing,
    Source,
    values,
)
from celery_taskq_beat.model.changes import NewChange
from celery_taskq_beat.model.rows import LAZY_ARGUMENTS, ScheduleRow
from celery_taskq_beat.publisher.outbox import send_now
from celery_taskq_beat.rules.healing import Unstarted, counted_from, is_late
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.schedules.declarations import Declarations
from celery_taskq_beat.schedules.factory_calls import FactoryCall
from celery_taskq_beat.store import changes as audit_trail
from celery_taskq_beat.store import fires, history, resending, schedules, unstarted
from celery_taskq_beat.store.engine.bulk import CHUNK
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.history import FireFilter
from celery_taskq_beat.threads import in_background


def list_fires(
    actor: Any = None,
    name: str | None = None,
    *,
    schedule_id: int | None = None,
    run_key: str | None = None,
    state: str | None = None,
    source: Source | None = None,
    tag: str | None = None,
    search: str | None = None,
    resent: bool | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    limit: int | None = None,
    app: Celery | None = None,
    connection: Any = None,
) -> Iterator[Fire]:
    """Yields the fires that match every filter, newest first.

    `since` (inclusive) and `until` bound the time when the fire was made, which is the time of its
    claim. `search` finds words anywhere in a run key or a schedule's name. `resent=False` leaves
    out the fires that have been resent, so with `state="failed"` it yields the failures that still
    need attention.
    """
    runtime = Runtime.of(app_of(actor, app))
    wanted = fire_filter(
        actor, name, schedule_id=schedule_id, run_key=run_key, state=state, source=source, tag=tag,
        search=search, resent=resent, since=since, until=until,
    )  # fmt: skip
    limit = values.optional(values.count, "limit", limit)
    size = min(limit or CHUNK, CHUNK)
    if wanted.actor is not None and wanted.name is not None and schedule_id is None:
        with runtime.reading(connection) as link:
            for row in schedules.by_identity(link, [(wanted.actor, wanted.name)]).values():
                wanted = wanted._replace(schedule_id=row.id)  # which has an index
    found = runtime.stream(
        connection, lambda link, last: history.fire_page(link, wanted, last, size)
    )
    return islice(found, limit)


def fire_filter(actor: Any = None, name: str | None = None, **given: Any) -> FireFilter:
    """Checks the filters of `list_fires`."""
    raw = FireFilter(**given)
    state = None if raw.state is None else values.choice("state", raw.state, tuple(FireState))
    return FireFilter(
        schedule_id=values.optional(values.row_id, "schedule_id", raw.schedule_id),
        actor=None if actor is None else name_of(actor),
        name=values.optional(values.text, "name", name),
        run_key=values.optional(values.key, "run_key", raw.run_key),
        state=state,
        source=None
        if raw.source is None
        else values.choice("source", raw.source, get_args(Source)),
        tag=values.optional(values.tag, "tag", raw.tag),
        since=values.optional(values.instant, "since", raw.since),
        until=values.optional(values.instant, "until", raw.until),
        search=values.optional(values.key, "search", raw.search),
        resent=values.optional(values.flag, "resent", raw.resent),
    )


def get_fire(fire_id: str, *, app: Celery | None = None, connection: Any = None) -> Fire:
    """Returns the fire with this id, or raises `NotFound`."""
    wanted = FireFilter(id=values.key("fire_id", str(fire_id)).strip().lower())
    with Runtime.of(app).reading(connection) as link:
        for fire in history.fire_page(link, wanted, None, 1) if str(fire_id).isascii() else ():
            return fire
    raise NotFound(f"There is no fire {quoted(fire_id)}. `celery taskq history` lists their ids.")


def resend(
    fire_id: str, *, force: bool = False, app: Celery | None = None, connection: Any = None
) -> Fire:
    """Sends a fire again with the same slot and arguments, and returns the fire that was sent.

    A `sent` or `lost` fire that never started goes out as its own next copy, and keeps its id and
    its task id. Any other fire must be failed, lost or suppressed, and a new fire takes its place.
    The new fire is admitted under the same rules as `ScheduleHandle.run_now`, and `force` has the
    same meaning as there.
    """
    runtime = Runtime.of(app)
    found = get_fire(fire_id, app=app, connection=connection)
    with runtime.reading(connection) as link:
        old = _resendable(link, found.id, lock=False)
        row = schedules.by_id(link, old.schedule_id) if old.schedule_id else None
    if old.payload is not None:
        call, payload = runtime.codec.decode(old.actor, old.payload), old.payload
    elif row:
        call, payload = call_for_slot(runtime, row, old.slot)
    else:
        raise NotFound(f"Fire {old.id} never had arguments, and its schedule is deleted.")
    is_unstarted = resending.is_unstarted(found.state, found.started_at)
    if is_unstarted and found.sent_at:
        with runtime.reading(connection) as link:
            call = counted_from(call, found.sent_at, link.now(), "countdown")
    if found.state == FireState.SENT:
        _send_next_copy(runtime, old, call, connection)
        return get_fire(old.id, app=app, connection=connection)

    def describe(new_id: str, now: datetime) -> NewFire:
        return old if is_unstarted else following_fire(old, new_id, now, payload)

    def write(link: Link, fire: NewFire, now: datetime, sender: str | None) -> int:
        if is_unstarted:
            _, copy = _lock_unstarted(link, old.id, found.state)
            unstarted.resend(link, old.id, sender, copy, late=False)
            _record_resend(link, old, copy=(copy - 1, copy))
            return copy
        _resendable(link, old.id, lock=True)
        resending.mark_resent(link, [(old.id, fire.id)])
        _record_resend(link, old, resent_as=(None, fire.id))
        return on_demand.insert(link, fire, now, sender)

    admitted = on_demand.fire_now(
        runtime, call, describe, connection=connection, force=force, write=write
    )
    if admitted.was_existing and admitted.holder.fire_id != old.id:
        raise InvalidInput(
            f"Fire {old.id} is not resent: task {admitted.holder.task_id} has taken its key since."
        )
    return get_fire(admitted.holder.fire_id, app=app, connection=connection)


def following_fire(old: NewFire, new_id: str, now: datetime, payload: bytes | None) -> NewFire:
    """The new fire that a resend makes of one that has started."""
    source: Source = "call" if old.source == "call" else "manual"
    return old._replace(
        id=new_id, task_id=new_id, source=source, due_at=now, payload=payload, unique_until=None
    )


def _send_next_copy(runtime: Runtime, fire: NewFire, call: Call, connection: object) -> None:
    """A `sent` fire has kept its place and its keys, so it is not admitted again."""
    sender = on_demand.sender_for(runtime, connection)
    with runtime.writing(connection) as link:
        seen, copy = _lock_unstarted(link, fire.id, FireState.SENT)
        late = is_late(seen, link.now(), runtime.settings.pending_timeout)
        unstarted.resend(link, fire.id, sender, copy, late=late or None)
        _record_resend(link, fire, copy=(copy - 1, copy))
        leased_at = time.monotonic()
    if sender:
        send_now(runtime, Outgoing(fire, copy, call), leased_at)


def _record_resend(link: Link, fire: NewFire, **fields: tuple[Any, Any]) -> None:
    audit_trail.record(link, [resend_change(fire, **fields)])


def resend_change(fire: NewFire, **fields: tuple[Any, Any]) -> NewChange:
    about = (fire.actor, fire.name, fire.schedule_id, fire.run_key, fire.id)
    return NewChange("resent", *about, fields)


def _lock_unstarted(link: Link, fire_id: str, state: FireState) -> tuple[Unstarted, int]:
    """Locks a fire that has never started, and returns it with its next copy's number."""
    locked = unstarted.lock(link, fire_id)
    if locked is None or locked[1] != state:
        raise InvalidInput(f"Fire {fire_id} is not resent: it is no longer {state}.")
    return locked[0], locked[0].copy + 1


def _resendable(link: Link, fire_id: str, *, lock: bool) -> NewFire:
    found = fires.read(link, fire_id, lock=lock)
    if found is None:
        raise NotFound(f"Fire {fire_id} has been pruned from history.")
    fire, state, resent_as = found
    if state not in RESENDABLE and (lock or state != FireState.SENT):
        raise InvalidInput(
            f"Fire {fire_id} is {state}. "
            "Only a sent, failed, lost or suppressed fire can be resent."
        )
    if resent_as:
        raise InvalidInput(f"Fire {fire_id} was resent as {resent_as}. If that failed, resend it.")
    return fire


def call_for_slot(runtime: Runtime, row: ScheduleRow, slot: datetime) -> tuple[Call, bytes]:
    """The schedule's call and its stored form. A factory runs here, within its timeout."""
    if not row.payload_factory:
        return runtime.codec.decode(row.actor, row.payload), row.payload
    lazy_calls = Declarations(runtime).lazy_calls if row.payload_factory == LAZY_ARGUMENTS else {}
    factory = FactoryCall(runtime, row, slot, lazy_calls)
    result = in_background(runtime.app, "factory", factory.run)
    timeout = runtime.settings.payload_factory_timeout.total_seconds()
    try:
        return result.result(timeout)
    except TimeoutError:
        factory.cancel()
        raise factory.failure(f"did not return within {timeout:g} s.") from None
