"""Whether things are firing as they should, and what to mend if they are not."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Literal

from celery import Celery

from celery_taskq_beat.errors import InvalidInput, StoreError
from celery_taskq_beat.fires.admission import policy_of
from celery_taskq_beat.model.rows import Identity
from celery_taskq_beat.reports.wording import counted, relative, schedule_label, span
from celery_taskq_beat.rules.admission import NO_RULES, Ledger
from celery_taskq_beat.rules.owed import ON_TIME
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.schedules.reconciling import app_name
from celery_taskq_beat.store import actors, beats, blocking, clock_recovery, schema
from celery_taskq_beat.store.clock_recovery import Correction
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.reports import health
from celery_taskq_beat.store.reports.health import Count

RECENT = timedelta(days=1)


@dataclass(frozen=True)
class StoreStatus:
    location: str  # with any password masked
    state: Literal["ready", "missing", "behind", "too new", "unreachable"]
    revision: str | None = None
    app: str | None = None  # the Celery app that it serves


@dataclass(frozen=True)
class BeatStatus:
    id: str
    fingerprint: str
    started_at: datetime
    seen_at: datetime


@dataclass(frozen=True)
class Workers:
    # `False`: a fire was sent over a minute ago, and no worker has been heard from since.
    # `None`: nothing has been sent that could tell.
    report_back: bool | None = None
    last_report_at: datetime | None = None
    not_started: Count = Count()  # fires of the last day, sent over a minute ago


@dataclass(frozen=True)
class Overdue:
    """What has been due for over a minute, and has no reason to wait."""

    count: Count = Count()
    late_by: timedelta | None = None  # the oldest
    examples: tuple[Identity, ...] = ()  # of schedules


@dataclass(frozen=True)
class Troubled:
    count: Count = Count()
    examples: tuple[Identity, ...] = ()


@dataclass(frozen=True)
class Waiting:
    """What is past its time on purpose, and so not overdue."""

    held_schedules: Count = Count()  # behind their previous fire
    deferred_schedules: Count = Count()  # their factories get no time
    blocked_one_offs: Count = Count()  # by a singleton or a cap
    blocked_actors: tuple[str, ...] = ()
    postponed_one_offs: Count = Count()  # unreadable, or duplicates under `unique_for`
    postponed_fires: Count = Count()  # unreadable


@dataclass(frozen=True)
class Status:
    """Unless the store is ready, only `store` and `problems` say anything."""

    store: StoreStatus
    now: datetime | None = None  # by the store's clock
    beats: tuple[BeatStatus, ...] = ()
    fingerprints_differ: bool = False
    workers: Workers = Workers()
    overdue_schedules: Overdue = Overdue()
    overdue_one_offs: Overdue = Overdue()
    unsent_fires: Overdue = Overdue()
    waiting: Waiting = Waiting()
    enabled_schedules: Count = Count()
    disabled_schedules: Count = Count()  # by anyone
    auto_disabled_schedules: Troubled = Troubled()
    failing_schedules: Troubled = Troubled()  # with strikes, and to be tried again
    pending_one_offs: Count = Count()
    pending_backfills: Count = Count()
    failed_fires: Count = Count()  # in the last day, and not resent
    lost_fires: Count = Count()
    caps: Mapping[str, int] = field(default_factory=dict)
    clock_correction: Correction | None = None  # in the last day
    problems: tuple[str, ...] = ()  # why what is due does not fire, each with its mend
    warnings: tuple[str, ...] = ()  # what else deserves a look

    @property
    def is_healthy(self) -> bool:
        return not self.problems


def status(app: Celery | None = None) -> Status:
    """A store that cannot be used is a problem in the result, and raises nothing."""
    runtime = Runtime.of(app)
    store = StoreStatus(str(runtime.database), "unreachable")
    try:
        state = schema.inspect(runtime.database)
        store = StoreStatus(store.location, state.verdict, state.revision)
        state.require_ready(store.location)
        with runtime.reading() as link:
            found = _read(runtime, link, store)
    except StoreError as error:
        store = replace(store, state="unreachable") if store.state == "ready" else store
        return Status(store, problems=(str(error),))
    return replace(
        found,
        problems=tuple(problems(found)),
        warnings=tuple(warnings(found, runtime)),
    )


def _read(runtime: Runtime, link: Link, store: StoreStatus) -> Status:
    now, settings = link.now(), runtime.settings
    cutoff = now - ON_TIME
    live = [BeatStatus(*beat[:4]) for beat in beats.live(link)]
    caps = actors.all_caps(link)
    blocked = _blocked_actors(runtime, link, cutoff, caps)

    def overdue(found: health.Matches, examples: list[Identity] | None = None) -> Overdue:
        return Overdue(found.total, found.first and now - found.first, tuple(examples or ()))

    def troubled(count: Count, examples: list[Identity]) -> Troubled:
        return Troubled(count, tuple(examples))

    return Status(
        store=replace(store, app=beats.read_tenancy(link).app),
        now=now,
        beats=tuple(live),
        fingerprints_differ=len({beat.fingerprint for beat in live}) > 1,
        workers=_workers(link, now),
        overdue_schedules=overdue(
            *health.overdue_schedules(link, cutoff, settings.pending_timeout)
        ),
        overdue_one_offs=overdue(health.late_one_offs(link, cutoff, blocked)),
        unsent_fires=overdue(health.unsent_fires(link, cutoff)),
        waiting=Waiting(
            held_schedules=health.held_schedules(link, cutoff, settings.pending_timeout),
            deferred_schedules=health.deferred_schedules(link, cutoff),
            blocked_one_offs=health.blocked_one_offs(link, cutoff, blocked) if blocked else Count(),
            blocked_actors=tuple(sorted(blocked)),
            postponed_one_offs=health.postponed_one_offs(link, cutoff, now + settings.retry_delay),
            postponed_fires=health.postponed_fires(link),
        ),
        enabled_schedules=health.enabled_schedules(link),
        disabled_schedules=health.disabled_schedules(link),
        auto_disabled_schedules=troubled(*health.auto_disabled_schedules(link)),
        failing_schedules=troubled(*health.failing_schedules(link)),
        pending_one_offs=health.pending_one_offs(link),
        pending_backfills=health.pending_backfills(link),
        failed_fires=health.fires_in(link, "failed", now - RECENT, now),
        lost_fires=health.fires_in(link, "lost", now - RECENT, now),
        caps=caps,
        clock_correction=clock_recovery.correction_since(link, now - RECENT),
    )


def _workers(link: Link, now: datetime) -> Workers:
    reported_at = health.last_worker_report(link, now)
    not_started = health.fires_in(link, "sent", now - RECENT, now - ON_TIME)
    since = reported_at or now - RECENT
    if not_started and health.fires_in(link, "sent", since, now - ON_TIME):
        return Workers(False, reported_at, not_started)
    return Workers(True if reported_at else None, reported_at, not_started)


def _blocked_actors(
    runtime: Runtime, link: Link, cutoff: datetime, caps: Mapping[str, int]
) -> set[str]:
    """The actors whose late one-offs are waiting for a singleton or a cap."""
    blocked: set[str] = set()
    while late := health.late_one_off_actors(link, cutoff, blocked):
        if not late <= runtime.app.tasks.keys():
            runtime.app.loader.import_default_modules()
        more = {actor for actor in late if _is_blocked(runtime, link, actor, cutoff, caps)}
        if not more:
            break
        blocked |= more
    return blocked


def _is_blocked(
    runtime: Runtime, link: Link, actor: str, cutoff: datetime, caps: Mapping[str, int]
) -> bool:
    policy = NO_RULES
    with suppress(InvalidInput):  # Beat postpones such an actor's one-offs, with the reason.
        policy = policy_of(runtime.app, actor)
    policy = policy._replace(max_pending=caps.get(actor, policy.max_pending))
    if not policy.singleton and policy.max_pending is None:
        return False
    ledger = Ledger({actor: policy})
    ledger.note(blocking.of_actors(link, [actor], runtime.settings.pending_timeout), {}, {})
    # A queue that moves has room for a moment, between one fire's end and the next tick.
    return bool(ledger.collision(actor)) or health.has_moved(link, actor, cutoff)


if TYPE_CHECKING:
    pass

START_BEAT = "Start one: `celery -A proj beat -S taskq`."
CHECK_BEAT = "Read beat's log: the broker may be down, or beat may be behind."


def problems(status: "Status") -> Iterator[str]:
    if not status.beats:
        yield f"No beat is alive, so nothing fires. {START_BEAT}"
    mend = CHECK_BEAT if status.beats else "Start a beat."
    for overdue, noun, how in (
        (status.overdue_schedules, "schedule", "overdue by"),
        (status.overdue_one_offs, "one-off", "overdue by"),
        (status.unsent_fires, "fire", "unsent for"),
    ):
        if overdue.late_by:
            how_long = f"{'up to ' if overdue.count.value > 1 else ''}{span(overdue.late_by)}"
            yield f"{counted(overdue.count, noun)} {how} {how_long}{_naming(overdue)}. {mend}"


def warnings(status: "Status", runtime: Runtime) -> Iterator[str]:
    if status.store.app not in (None, app_name(runtime.app)):
        yield (
            f"This store serves the app {status.store.app!r}, not {app_name(runtime.app)!r}. "
            "Check -A and taskq_url."
        )
    if status.now and (correction := status.clock_correction):
        yield (
            f"The store's clock was ahead, by {span(correction.reached - correction.noticed_at)}. "
            f"Schedules resumed {relative(correction.noticed_at, status.now)}. What fired early "
            "will not fire again: see `celery taskq history`, and check the server's time."
        )
    if status.fingerprints_differ:
        yield (
            "Live beats have different declarations, and the newest rule. "
            "Unless a rollout is under way, stop the old beats."
        )
    if status.now and status.workers.report_back is False:
        last = status.workers.last_report_at
        since = f" (the last did {relative(last, status.now)})" if last else ""
        yield (
            f"No worker reports back{since}. "
            "Check that workers run, consume the right queues, have celery-taskq-beat installed "
            + ("and reach the store." if runtime.is_shared else "and share a taskq_url with beat.")
        )
    elif status.workers.not_started:
        yield (
            f"{counted(status.workers.not_started, 'fire')} sent over a minute ago and not "
            "started. Workers may be behind, or none may consume the queue: "
            "`celery taskq history --state sent`."
        )
    yield from _about_schedules(status)
    yield from _about_fires(status)


def _about_schedules(status: "Status") -> Iterator[str]:
    if (disabled := status.auto_disabled_schedules).count:
        yield (
            f"{counted(disabled.count, 'schedule')} disabled after repeated failures"
            f"{_naming(disabled)}. `celery taskq show` gives the error; mend it, then `enable`."
        )
    if (failing := status.failing_schedules).count:
        yield (
            f"{counted(failing.count, 'schedule')} failing, and to be tried again"
            f"{_naming(failing)}. `celery taskq show` gives the error."
        )
    if deferred := status.waiting.deferred_schedules:
        yield (
            f"{counted(deferred, 'schedule')} deferred for over a minute. Make payload factories "
            "quicker, or raise taskq_factory_concurrency or taskq_tick_deadline."
        )


def _about_fires(status: "Status") -> Iterator[str]:
    if postponed := status.waiting.postponed_one_offs:
        yield f"{counted(postponed, 'one-off')} postponed. `celery taskq once list` says why."
    if unreadable := status.waiting.postponed_fires:
        yield (
            f"{counted(unreadable, 'fire')} unreadable, and kept. "
            "`celery taskq history --state unsent` says why."
        )
    for count, state in ((status.failed_fires, "failed"), (status.lost_fires, "lost")):
        if count:
            yield (
                f"{counted(count, 'fire')} {state} in the last day. "
                f"See `celery taskq history --state {state}`, then `resend`."
            )
    for actor in (actor for actor, cap in status.caps.items() if cap == 0):
        yield f"A cap of 0 stops every fire of {actor}. Lift it with `limit ACTOR --clear`."


def _naming(found: "Overdue | Troubled") -> str:
    names = [schedule_label(*identity) for identity in found.examples]
    more = ", and more" if found.count.value > len(names) else ""
    return f": {', '.join(names)}{more}" if names else ""
