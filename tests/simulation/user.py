"""The user's steps, through the public API. What each call answers goes into the promises."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import count

from celery_taskq_beat import (
    NotFound,
    Refused,
    StoreUnavailable,
    cancel_scheduled,
    create_schedule,
    schedule_once,
)
from tests.simulation.faults import Crash
from tests.simulation.promises import Call, Era, Timeline

PROCESS = ("user",)
PAST = datetime(2027, 2, 1, tzinfo=UTC)


def factory():
    return {"made": True}


def every(minutes):
    return f"*/{minutes} * * * *"


class User:
    def __init__(self, world, schedules):
        self._world = world
        self._promises = world.promises
        self._tasks = world.rig.app.tasks
        self._tokens = count(1)
        self._latest = {}  # by run key, the call that was stored last
        self._schedules = schedules
        self._handles = {}
        self._known_skips = set()
        for place in range(len(schedules)):
            self._create(place)

    def once(self, step):
        run_at = self._world.now + timedelta(seconds=step.seconds)
        token, call = self._new_call(run_at, step.idempotency_key)
        entry = self._try(
            step,
            lambda: schedule_once(
                self._tasks[step.actor],
                token,
                run_at=run_at,
                run_key=step.run_key,
                idempotency_key=step.idempotency_key,
            ),
        )
        if entry and entry.was_existing:
            call.must_run = False
            return
        self._withdraw(step.run_key, entry and entry.replaced)
        if entry:
            call.must_run = True
            self._latest[step.run_key] = call

    def cancel(self, step):
        self._withdraw(step.run_key, self._try(step, lambda: cancel_scheduled(step.run_key)))

    def delay(self, step):
        token, call = self._new_call(None)
        try:
            call.must_run = self._try(step, lambda: bool(self._tasks["singleton"].delay(token)))
        except Refused:
            call.must_run = False

    def edit(self, step):
        place = step.schedule % len(self._schedules)
        handle = self._handles.get(place)
        if handle is None:
            self._create(place)
        elif step.action == "run_now":
            with suppress(Refused):
                self._try(step, handle.run_now)
        elif step.action == "backfill":
            self._backfill(step, handle)
        else:
            self._change(step, place, handle)

    def owed_slots(self):
        return [handle.refresh().next_slot for handle in self._handles.values()]

    def note_suppressed(self):
        for handle in self._handles.values():
            timeline = self._promises.timelines[handle.id]
            for skip in handle.skipped(10_000):
                # Under cancel_other, a backlog's earlier slots would only be cancelled.
                is_by_rule = skip.reason != "missed" or timeline.overlap == "cancel_other"
                if is_by_rule and skip not in self._known_skips:
                    period = timedelta(minutes=timeline.eras[-1].minutes)
                    timeline.suppressed |= {skip.slot + n * period for n in range(skip.slots)}
                    self._known_skips.add(skip)

    def _create(self, place):
        actor, overlap, has_factory = self._schedules[place]
        with self._world.faults.turn(PROCESS), suppress(StoreUnavailable):
            handle = self._handles[place] = create_schedule(
                self._tasks[actor],
                every(1),
                name=f"schedule-{place}",
                args=[next(self._tokens)],
                overlap=overlap,
                catch_up_window=timedelta(days=1),
                payload_factory=factory if has_factory else None,
            )
            era = Era(1, self._world.now, self._world.now)
            self._promises.timelines[handle.id] = Timeline(actor, overlap, [era])

    def _backfill(self, step, handle):
        """Of two slots that no other backfill has. One of a disabled schedule would go on."""
        with self._world.observing():
            _, minutes, is_enabled = self._read(handle)
        first = PAST - next(self._tokens) * timedelta(minutes=10)
        last = first + timedelta(minutes=minutes)
        if is_enabled and self._try(step, lambda: handle.backfill(first, last)):
            self._promises.timelines[handle.id].backfill_owes |= {first, last}

    def _change(self, step, place, handle):
        world, timeline = self._world, self._promises.timelines[handle.id]
        with world.observing():
            self.note_suppressed()
            before, owed = self._read(handle), handle.next_slot
        (token, minutes, is_enabled), new_token = before, next(self._tokens)
        change, wanted = {
            "arguments": (lambda: handle.update(args=[new_token]), (new_token, *before[1:])),
            "timing": (lambda: handle.update(every(3 - minutes)), (token, 3 - minutes, is_enabled)),
            "switch": (
                handle.disable if is_enabled else handle.enable,
                (token, minutes, not is_enabled),
            ),
            "delete": (lambda: handle.delete() or True, None),
        }[step.action]
        began = len(world.times) - 1
        has_answered = self._try(step, change)
        with world.observing():
            after = self._read(handle)
            committed = {fire.id: fire for fire in handle.history(None)}
        fires = [fire for fire in committed.values() if fire.source == "schedule"]
        possible = [wanted] if has_answered else [wanted, before]
        self._promises.require(after in possible, "change undone", step, after)
        if after is None:
            del self._handles[place]
        else:
            timeline.changes.append((set(committed), after[0]))
            if after[2] != is_enabled:
                timeline.fires_when_disabled = None if after[2] else set(committed)
        if after is None or after[1:] != before[1:]:
            timeline.backfill_owes.clear()
            if is_enabled:
                era = timeline.eras[-1]
                era.must_fire_before = owed
                era.may_fire_until = max((fire.slot for fire in fires), default=era.may_fire_after)
                if step.action == "timing":  # What was owed stays owed.
                    era.may_fire_until = max(world.times)
            if after and after[2]:
                timeline.eras.append(Era(after[1], min(world.times[began:]), max(world.times)))

    def _read(self, handle):
        try:
            handle.refresh()
        except NotFound:
            return None
        minutes = int(handle.expression.split()[0].removeprefix("*/"))
        return handle.args[0], minutes, handle.state == "enabled"

    def _new_call(self, due, idempotency_key=None):
        token = next(self._tokens)
        call = self._promises.calls[token] = Call(due, idempotency_key)
        return token, call

    def _withdraw(self, run_key, was_pending):
        """`was_pending` is the store's answer, or `None` if none came."""
        if call := self._latest.pop(run_key, None):
            call.must_run = None if was_pending is None else not was_pending

    def _try(self, step, call):
        with self._world.faults.turn(PROCESS, step.fault), suppress(StoreUnavailable, Crash):
            return call()
        return None
