"""A status in words: what is wrong, and the mend."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from celery_taskq_beat.api.wording import counted, relative, schedule_label, span
from celery_taskq_beat.declarations.apply import tenant_name
from celery_taskq_beat.runtime import Runtime

if TYPE_CHECKING:
    from celery_taskq_beat.api.status import Overdue, Status, Troubled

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
    if status.store.app not in (None, tenant_name(runtime.app)):
        yield (
            f"This store serves the app {status.store.app!r}, not {tenant_name(runtime.app)!r}. "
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
