"""The loop that every beat runs: look, plan, claim, publish, settle, sleep."""

import logging
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from celery_taskq_beat.beat import due_work
from celery_taskq_beat.beat.claims import Claim, Claimer
from celery_taskq_beat.beat.dispatch import Dispatcher
from celery_taskq_beat.beat.due_work import Lanes, Sweep
from celery_taskq_beat.beat.factories import Factories
from celery_taskq_beat.beat.healing import Healer
from celery_taskq_beat.beat.outage import Outage
from celery_taskq_beat.beat.planning import plan_rows
from celery_taskq_beat.beat.presence import Presence
from celery_taskq_beat.beat.starting import CalendarCheck
from celery_taskq_beat.beat.timekeeping import ClockWatch, ZoneWatch
from celery_taskq_beat.beat.upkeep import Upkeep
from celery_taskq_beat.errors import ConfigurationError, StoreDamaged, StoreError, StoreNotReady
from celery_taskq_beat.model import HEARTBEAT
from celery_taskq_beat.publisher.outbox import Outbox, Sender, process_name
from celery_taskq_beat.publisher.survey import Surveyor
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.schedules.declarations import Declarations
from celery_taskq_beat.store import due
from celery_taskq_beat.store.due import Look
from celery_taskq_beat.store.engine.database import Database
from celery_taskq_beat.telemetry.reporter import Reporter

logger = logging.getLogger(__name__)

_SOON = 0.05
_GATHER = 0.02  # for quick factories to end, so that they share a claim


class Beat:
    def __init__(
        self,
        runtime: Runtime,
        database: Database,
        sender: Sender,
        added_entries: Mapping[str, Any] | None = None,
        surveyor: Surveyor | None = None,
    ) -> None:
        self.id = f"{process_name()}:{secrets.token_hex(3)}"
        self.is_stopping = False
        self.has_changed = False  # by the latest tick
        self.declarations = declarations = Declarations(runtime, added_entries)
        self.factories = Factories(runtime, declarations.lazy_calls)
        self._runtime = runtime
        self._database = database
        self._reporter = Reporter(runtime, self.id)
        self._outbox = Outbox(database, sender, self._reporter)
        self._claimer = Claimer(runtime, database, self.id)
        self._presence = Presence(runtime, database, declarations, self._reporter)
        self._upkeep = Upkeep(runtime, database)
        self._healer = surveyor and Healer(runtime, database, surveyor)
        self._clock_watch = ClockWatch(database)
        self._zone_watch = ZoneWatch(database, runtime.monotonic)
        self._calendar_check = CalendarCheck(database)
        self._outage = Outage()
        self._dispatcher = Dispatcher(runtime, self._outbox)
        self._was_locked_out = False
        self._full_actors: set[str] = set()
        self._missing_factories: set[str | None] = set()
        self._lanes = Lanes(database, self._presence.share, runtime.settings.pending_timeout)
        for problem in declarations.problems:
            logger.error("%s", problem)
        for warning in declarations.warnings:
            logger.warning("%s", warning)
        self._reporter.beat_started()

    def tick(self) -> float:
        """Gives the seconds to sleep. Once beat has started, only a damaged file ends it."""
        try:
            pause = self.tick_or_raise()
        except Exception as error:
            is_fatal = isinstance(error, StoreNotReady | ConfigurationError)
            if isinstance(error, StoreDamaged) or (is_fatal and not self._presence.has_started):
                raise
            return self._outage.note(error)
        self._outage.end()
        return pause

    def tick_or_raise(self) -> float:
        started = time.monotonic()
        try:
            return self._tick()
        except Exception as error:
            self._dispatcher.recover()
            self.factories.abandon()
            if isinstance(error, StoreError):
                self._presence.lose_touch()
            raise
        finally:
            self._reporter.tick_ended(time.monotonic() - started)

    def close(self) -> None:
        self.is_stopping = True
        with suppress(StoreError):
            self._outbox.settle()
            self._presence.leave()
        self._reporter.beat_stopped()
        self._outbox.sender.close()
        if self._healer:
            self._healer.close()
        self._database.close()

    def _tick(self) -> float:
        settings, monotonic = self._runtime.settings, self._runtime.monotonic
        self.has_changed = self._was_locked_out = False
        self._outbox.settle()
        if is_heartbeat := self._presence.keep_up():
            self._missing_factories.clear()
            self._upkeep.notice_dead_workers(self._presence.seconds_in_touch)
        deadline = monotonic() + settings.tick_deadline.total_seconds()
        done_before = self._dispatcher.done
        look, looked_at = self._look()
        was_ahead = self._clock_watch.recover_if_needed(look.now, ask_store=is_heartbeat)
        if was_ahead or self._zone_watch.step(look.now) | self._calendar_check.step(look.now):
            look, looked_at = self._look()
        sweeps = self._lanes.sweeps_for(look, is_in_round=self.factories.is_open)
        if "once" in look.due:
            self._full_actors = self._claimer.still_full(self._full_actors)
        while has_more := self._serve(look, sweeps):
            if self.is_stopping or monotonic() >= deadline:
                break
            look, looked_at = self._look()
        self._dispatcher.finish()
        has_sent = self._dispatcher.done > done_before
        self.has_changed |= has_sent
        if self._healer and not self.is_stopping:
            self._healer.keep_up(self._presence.seconds_in_touch, has_sent=has_sent)
        has_more_to_prune = self._upkeep.prune(look.now, look.upcoming)
        if has_more or self.has_changed:
            return 0
        pause = min(settings.tick_interval.total_seconds(), self._presence.seconds_to_heartbeat)
        is_checking = self._zone_watch.is_in_round or self._calendar_check.is_running
        if has_more_to_prune or self._was_locked_out or is_checking:
            pause = min(pause, _SOON)
        if look.upcoming:
            due_at = looked_at + (look.upcoming - look.now).total_seconds()
            pause = min(pause, self._prepare_for(look.upcoming, due_at))
        return max(pause, 0)

    def _prepare_for(self, upcoming: datetime, due_at: float) -> float:
        """Reads the rows of the next instant shortly before it. Gives the seconds to wait."""
        monotonic = self._runtime.monotonic
        if self._runtime.clock or self.factories.is_open:
            return due_at - monotonic()
        if due_at - monotonic() > 1.5 * due_work.LEAD:
            return due_at - monotonic() - due_work.LEAD

        def has_time() -> bool:
            return due_at - monotonic() > _SOON

        if self._lanes.prepared_for is None and has_time():
            self._dispatcher.connect()
            size = self._dispatcher.batch_size
            self._lanes.prepare(upcoming, size, has_time, with_one_offs=not self._full_actors)
        return due_at - monotonic()

    def _look(self) -> tuple[Look, float]:
        with self._database.connect() as link:
            return due.look(link), self._runtime.monotonic()

    def _serve(self, look: Look, sweeps: list[Sweep]) -> bool:
        """One batch from each lane that has work. Tells whether any has more."""
        has_unsent = look.has_lapsed_fires or self._dispatcher.has_leftovers
        if not (look.due or has_unsent or self.factories.is_open):
            return False
        self._dispatcher.connect()  # While the broker is failing, nothing is claimed.
        has_more = has_unsent and self._send_next_copies()
        for sweep in sweeps:
            size = self._dispatcher.batch_size
            has_room = not sweep.lane.with_factory or self.factories.has_room(size)
            if sweep.lane.queue in look.due and has_room and not self.is_stopping:
                has_more |= self._fire_next_batch(sweep, look.now)
        if self.factories.is_open and not self.is_stopping and not self._runtime.clock:
            self.factories.wait(_GATHER, for_all=True)
            self.harvest(more_follows=has_more)
        return has_more

    def _send_next_copies(self) -> bool:
        """Tells whether any went out."""
        dispatcher = self._dispatcher
        dispatcher.finish()  # The batch in hand is unsent too, but it is no leftover.
        done_before = dispatcher.done
        # After an outage every lease looks lapsed, until its beat has had time to settle.
        lapsed = self._presence.seconds_in_touch >= HEARTBEAT.total_seconds()
        own = dispatcher.has_leftovers
        claim = self._claimer.unsent(dispatcher.batch_size, own=own, lapsed=lapsed)
        dispatcher.has_leftovers &= bool(claim.messages)
        self._send(claim)
        return dispatcher.done > done_before

    def _fire_next_batch(self, sweep: Sweep, now: datetime) -> bool:
        """Tells whether the lane has more."""
        queue, size = sweep.lane.queue, self._dispatcher.batch_size
        rows, has_more = sweep.next_page(now, size, self._full_actors if queue == "once" else ())
        is_burst = has_more and len(rows) > size // 4
        if queue == "once":
            if rows:
                self._send(self._claimer.one_offs(rows), is_burst)
            return has_more
        if self._missing_factories:
            rows = [row for row in rows if row.payload_factory not in self._missing_factories]
        plans = plan_rows(self._runtime, self.declarations, rows, now, size)
        if sweep.lane.with_factory:
            self.factories.offer([plan for plan in plans if plan.owed and plan.owed.slots])
            plans = [plan for plan in plans if not (plan.owed and plan.owed.slots)]
        if plans:
            self._send(self._claimer.slots(queue, plans), is_burst)
        return has_more

    def harvest(self, *, more_follows: bool = False) -> None:
        """Claims the slots whose factory has ended, and defers those that got no time."""
        harvest = self.factories.collect()
        if harvest.missing and self._presence.is_in_rollout():
            # The other release may have it. Until the next heartbeat, it is left to that one.
            self._missing_factories |= {plan.row.payload_factory for plan in harvest.missing}
            harvest.deferred += harvest.missing
        else:
            harvest.ready += harvest.missing
        for act, plans in (
            (self._claimer.slots, harvest.ready),
            (self._claimer.defer, harvest.deferred),
        ):
            for lane in due_work.FACTORY_LANES:
                is_backfill = lane.queue == "backfills"
                if own := [plan for plan in plans if bool(plan.row.backfill_of) == is_backfill]:
                    self._send(act(lane.queue, own), more_follows)

    def _send(self, claim: Claim, more_follows: bool = False) -> None:
        self.has_changed |= claim.has_changed
        self._was_locked_out |= claim.was_locked_out
        self._full_actors.update(claim.full_actors)
        self._dispatcher.send(claim, more_follows=more_follows)
