"""Judges the facts of a `Status`: what is wrong, how badly, with what, and how to mend it."""

import shlex
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from celery_taskq_beat.reports.status import Finding, Status
from celery_taskq_beat.reports.wording import (
    counted,
    local_time,
    relative,
    schedule_label,
    sentence,
    span,
)
from celery_taskq_beat.rules.outcomes import KEEPS_HAPPENING
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.schedules.reconciling import app_name
from celery_taskq_beat.store.reports.health import Concerned, Count
from celery_taskq_beat.timing.parsing import app_timezone

START_BEAT = "Start one: `celery -A proj beat -S taskq`."
CHECK_BEAT = "Read beat's log: the broker may be down, or beat may be behind."
_NAMES_IN_TEXT = 3
_COUNTS_WITHIN = timedelta(minutes=5)
_SHOW_ERROR = "`celery taskq show` gives the error."
_END_THE_RUN = "`celery taskq show` gives that fire. If it hangs, stop it, and set a time limit."
_CHECK_QUEUE = "Workers may be behind, or none may consume the queue: "


class _Wording(NamedTuple):
    """A kind of finding that counts rows."""

    severity: Literal["problem", "warning"]
    noun: Literal["schedule", "fire", "one-off"]
    what: str  # `{age}` is the age of the oldest, and `{queues}` where they were sent
    mend: str
    state: str | None = None  # of its fires


_COUNTED = {
    "overdue": _Wording("problem", "schedule", "overdue by {age}", CHECK_BEAT),
    "overdue_one_offs": _Wording("problem", "one-off", "overdue by {age}", CHECK_BEAT),
    "unsent": _Wording("problem", "fire", "unsent for {age}", CHECK_BEAT, "unsent"),
    "success_overdue": _Wording(
        "problem", "schedule", "with no success in the expected time, overdue by {age}",
        "`celery taskq show` says what became of the latest slots.",
    ),
    "keeps_failing": _Wording(
        "problem", "schedule", f"whose last {KEEPS_HAPPENING} or more runs failed or were lost",
        _SHOW_ERROR,
    ),
    "not_started": _Wording(
        "warning", "fire", "sent and not started for {age}{queues}",
        _CHECK_QUEUE + "`celery taskq history --state sent`.", "sent",
    ),
    "retry_not_started": _Wording(
        "warning", "fire", "whose retry or next task has not started for {age}",
        _CHECK_QUEUE + "`celery taskq history --state retrying`.", "retrying",
    ),
    "last_run_failed": _Wording(
        "warning", "schedule", "with no success since a run failed or was lost", _SHOW_ERROR
    ),
    "auto_disabled": _Wording(
        "warning", "schedule", "disabled after repeated failures",
        "`celery taskq show` gives the error; mend it, then `enable`.",
    ),
    "strikes": _Wording("warning", "schedule", "failing, and to be tried again", _SHOW_ERROR),
    "deferred": _Wording(
        "warning", "schedule", "deferred for over a minute",
        "Make payload factories quicker, or raise taskq_factory_concurrency or "
        "taskq_tick_deadline.",
    ),
    "held": _Wording(
        "warning", "schedule", "held for {age} behind an unfinished fire", _END_THE_RUN
    ),
    "skipping": _Wording(
        "warning", "schedule", "skipping slots behind an unfinished fire", _END_THE_RUN
    ),
    "dropped": _Wording(
        "warning", "schedule", "whose slots are dropped by a singleton or a cap",
        "`celery taskq show` says which. Let the actor's other fires end, or raise the cap.",
    ),
    "missed": _Wording(
        "warning", "schedule", "with missed slots that did not catch up",
        "`celery taskq show` lists them, and `backfill` fires them.",
    ),
    "expired": _Wording(
        "warning", "schedule", "whose latest fire expired before a worker started it",
        "Add workers, or raise the send option `expires`.",
    ),
    "suppressed": _Wording(
        "warning", "schedule", f"whose last {KEEPS_HAPPENING} or more fires were suppressed",
        "The task's apply_async or a hook sent nothing. Look for a lock that was never freed.",
    ),
    "unreadable": _Wording(
        "warning", "fire", "unreadable, and kept",
        "`celery taskq history --state unsent` says why.", "unsent",
    ),
    **{
        state: _Wording(
            "warning", "fire", f"{state} in the last day",
            f"See `celery taskq history --state {state} --not-resent`, then `resend`.", state,
        )
        for state in ("failed", "lost")
    },
    "expired_once": _Wording(
        "warning", "fire", "of one-offs or calls expired in the last day",
        "See `celery taskq history --state expired`.", "expired",
    ),
    "suppressed_once": _Wording(
        "warning", "fire", "of one-offs suppressed in the last day",
        "See `celery taskq history --state suppressed --not-resent`, then `resend`.", "suppressed",
    ),
}  # fmt: skip


def findings(status: Status, runtime: Runtime) -> Iterator[Finding]:
    assert status.now is not None
    yield from _about_beats(status)
    yield from _about_the_store(status, status.now, runtime)
    yield from _about_operators(status, status.now, app_timezone(runtime.app))
    yield from _about_workers(status, status.now, runtime)
    for kind in _COUNTED:
        if kind in status.concerned:
            yield _counted(kind, status.concerned[kind], status.now, has_beats=bool(status.beats))
    yield from _about_one_offs(status)


def _counted(kind: str, found: Concerned, now: datetime, *, has_beats: bool) -> Finding:
    severity, noun, what, mend, state = _COUNTED[kind]
    age = f"{'up to ' if found.count.value > 1 else ''}{span(now - (found.since or now))}"
    plural = "s" if found.queues[1:] else ""
    queues = f" in the queue{plural} {', '.join(map(repr, found.queues))}" if found.queues else ""
    mend = "Start a beat." if mend == CHECK_BEAT and not has_beats else mend
    what = what.format(age=age, queues=queues)
    in_full = f" (`celery taskq list --finding {kind}`)" if noun == "schedule" else ""
    text = f"{counted(found.count, noun)} {what}: {_names(found, in_full)}. {mend}"
    if noun == "schedule":
        filters = {"finding": kind}
        return Finding(kind, severity, text, found.count, found.schedules, "schedules", filters)
    if state is None:
        return Finding(kind, severity, text, found.count, (), "once")
    return Finding(kind, severity, text, found.count, found.schedules, "fires", {"state": state})


def _names(found: Concerned, in_full: str) -> str:
    labels = (schedule_label(each.actor, each.name) for each in found.schedules)
    names = list(dict.fromkeys([*labels, *found.actors]))
    more = f", and more{in_full}" if found.has_unnamed or names[_NAMES_IN_TEXT:] else ""
    return ", ".join(names[:_NAMES_IN_TEXT]) + more


def _about_beats(status: Status) -> Iterator[Finding]:
    if not status.beats:
        yield Finding("no_beat", "problem", f"No beat is alive, so nothing fires. {START_BEAT}")
        return
    senders = {beat.broker: beat.id for beat in status.beats if beat.broker}
    if len(senders) > 1:
        which = "; ".join(f"{beat} to {broker}" for broker, beat in senders.items())
        yield Finding(
            "brokers_differ",
            "problem",
            f"Live beats send to different brokers, and each fire goes to only one: {which}. "
            "Stop the wrong beat, or give its environment a taskq_url of its own.",
        )
    newest = max(status.beats, key=lambda beat: beat.started_at)
    if invalid := newest.invalid_declarations:
        more = " Beat's log has the others." if invalid > _NAMES_IN_TEXT else ""
        reasons = " ".join(map(sentence, newest.refusals[:_NAMES_IN_TEXT]))
        text = (
            f"{counted(invalid, 'invalid declaration')}. {reasons}{more} Restart beat once mended."
        )
        yield Finding("invalid_declarations", "problem", text, Count(invalid))
    if status.fingerprints_differ:
        yield Finding(
            "rollout",
            "warning",
            "Live beats have different declarations, and the newest ones apply. "
            "Unless a rollout is under way, stop the old beats.",
        )


def _about_the_store(status: Status, now: datetime, runtime: Runtime) -> Iterator[Finding]:
    if status.store.app not in (None, app_name(runtime.app)):
        yield Finding(
            "other_app",
            "warning",
            f"This store serves the app {status.store.app!r}, not {app_name(runtime.app)!r}. "
            "Check -A and taskq_url.",
        )
    long_ago = now - _COUNTS_WITHIN
    has_had_time = any(beat.revision and beat.started_at < long_ago for beat in status.beats)
    if has_had_time and (status.counted_until or long_ago) <= long_ago:
        yield Finding(
            "counting_behind",
            "warning",
            "Beats have not counted the fires that finished lately, so failing schedules and "
            "overdue successes may be missing here. Read beat's log.",
        )
    if snapshot := status.old_snapshot:
        age = f", open for {span(now - snapshot.since)}," if snapshot.since else ""
        yield Finding(
            "old_snapshot",
            "warning",
            f"Beat is slowed down: {snapshot.holder}{age} keeps the database from clearing away "
            f"deleted rows, and each look for due work reads {snapshot.pages:,} pages. Nothing is "
            "lost. End it, or let it finish.",
        )
    if correction := status.clock_correction:
        yield Finding(
            "clock_was_ahead",
            "warning",
            f"The store's clock was ahead, by {span(correction.reached - correction.noticed_at)}. "
            f"Schedules resumed {relative(correction.noticed_at, now)}. What fired early "
            "will not fire again: see `celery taskq history`, and check the server's time.",
        )


def _about_operators(status: Status, now: datetime, zone: str) -> Iterator[Finding]:
    """What someone has stopped on purpose, and may have forgotten."""
    for pause in status.pauses:
        until = f", until {local_time(pause.until, zone)}" if pause.until else ""
        note = f" {sentence(pause.note)}" if pause.note else ""
        command = shlex.join(["celery", "taskq", "resume", *filter(None, [pause.actor])])
        text = (
            f"{pause.actor or 'Everything'} is paused, since {relative(pause.paused_at, now)}"
            f"{until}.{note} End the pause with `{command}`."
        )
        filters = {"actor": pause.actor} if pause.actor else {}
        yield Finding("paused", "warning", text, rows="schedules", filters=filters)
    if status.pauses and (old := [beat.id for beat in status.beats if beat.revision is None]):
        text = f"The beat {old[0]} runs an older release, which fires despite a pause. Stop it."
        yield Finding("pause_ignored", "problem", text, Count(len(old)))
    for actor in (actor for actor, cap in status.caps.items() if cap == 0):
        command = shlex.join(["celery", "taskq", "limit", actor, "--clear"])
        text = f"A cap of 0 stops every fire of {actor}. Lift it with `{command}`."
        yield Finding("cap_of_zero", "warning", text, rows="schedules", filters={"actor": actor})


def _about_workers(status: Status, now: datetime, runtime: Runtime) -> Iterator[Finding]:
    if status.workers.report_back is False:
        last = status.workers.last_report_at
        since = f" (the last did {relative(last, now)})" if last else ""
        text = (
            f"No worker reports back{since}. "
            "Check that workers run, consume the right queues, have celery-taskq-beat installed "
            + ("and reach the store." if runtime.is_shared else "and share a taskq_url with beat.")
        )
        yield Finding("no_workers", "warning", text, rows="fires", filters={"state": "sent"})


def _about_one_offs(status: Status) -> Iterator[Finding]:
    waiting = status.waiting
    if count := waiting.postponed_one_offs:
        text = f"{counted(count, 'one-off')} postponed. `celery taskq once list` says why."
        yield Finding("postponed", "warning", text, count, rows="once")
    if count := waiting.blocked_one_offs:
        text = (
            f"{counted(count, 'one-off')} waiting for over a minute behind a singleton or a cap: "
            f"{', '.join(waiting.blocked_actors)}. Let the other fires end, or raise the cap."
        )
        yield Finding("blocked", "warning", text, count, rows="once")
