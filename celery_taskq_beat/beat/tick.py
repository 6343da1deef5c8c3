"""The loop that every beat runs: look, plan, claim, publish, settle, sleep."""

import logging
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from celery_taskq_beat.beat.claims import Claim, Claimer
from celery_taskq_beat.beat.factories import Factories
from celery_taskq_beat.beat.outage import Outage
from celery_taskq_beat.beat.planning import plan_rows
from celery_taskq_beat.beat.presence import Presence
from celery_taskq_beat.beat.sweep import Sweep
from celery_taskq_beat.beat.upkeep import Upkeep
from celery_taskq_beat.declarations.collect import Declarations
from celery_taskq_beat.errors import ConfigurationError, StoreError, StoreNotReady
from celery_taskq_beat.model import REPORT_GRACE
from celery_taskq_beat.outbox import Outbox, Sender, process_name
from celery_taskq_beat.publisher import HeldUp
from celery_taskq_beat.rules.outcome import Plan
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import due
from celery_taskq_beat.store.database import Database
from celery_taskq_beat.store.due import Lane, Look, Queue
from celery_taskq_beat.telemetry.reporter import Reporter

logger = logging.getLogger(__name__)

BATCH = 500
_SMALLEST_BATCH = 10
_SOON = 0.05
_GATHER = 0.02  # for quick factories to end, so that they share a claim
_STATIC_LANES = (Lane("schedules"), Lane("once"), Lane("backfills"))
_FACTORY_LANES = (Lane("schedules", with_factory=True), Lane("backfills", with_factory=True))


class Beat:
    def __init__(
        self,
        runtime: Runtime,
        database: Database,
        sender: Sender,
        added_entries: Mapping[str, Any] | None = None,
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
        self._outage = Outage()
        self._batch = BATCH
        self._has_leftovers = False  # fires that this beat claimed and did not get out
        self._was_locked_out = False
        self._full_actors: set[str] = set()
        self._missing_factories: set[str | None] = set()
        self._factory_sweeps: list[Sweep] = []
        for problem in declarations.problems:
            logger.error("%s", problem)
        for warning in declarations.warnings:
            logger.warning("%s", warning)
        self._reporter.beat_started(database)

    def tick(self) -> float:
        """Gives the seconds to sleep. Once beat has started, no error ends it."""
        try:
            pause = self.tick_or_raise()
        except Exception as error:
            if not self._presence.has_started and isinstance(
                error, StoreNotReady | ConfigurationError
            ):
                raise
            return self._outage.note(error)
        self._outage.end()
        return pause

    def tick_or_raise(self) -> float:
        started = time.monotonic()
        try:
            return self._tick()
        except Exception as error:
            self._has_leftovers = True  # A claim may have committed unseen.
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
        self._database.close()

    def _tick(self) -> float:
        settings, monotonic = self._runtime.settings, self._runtime.monotonic
        self.has_changed = self._was_locked_out = False
        self._outbox.settle()
        if self._presence.keep_up():
            self._missing_factories.clear()
            self._upkeep.notice_dead_workers(self._presence.seconds_in_touch)
        deadline = monotonic() + settings.tick_deadline.total_seconds()
        sweeps = self._new_sweeps(_STATIC_LANES)
        if not self.factories.is_open:
            self._factory_sweeps = self._new_sweeps(_FACTORY_LANES)
        has_more, is_first = True, True
        while has_more and not self.is_stopping and monotonic() < deadline:
            with self._database.connect() as link:
                look = due.look(link)
            looked_at = monotonic()
            if is_first and "once" in look.due:
                self._full_actors = self._claimer.still_full(self._full_actors)
            has_more, is_first = self._serve(look, sweeps), False
        if is_first or has_more:
            return 0
        pause = min(settings.tick_interval.total_seconds(), self._presence.seconds_to_heartbeat)
        if self._upkeep.prune(look.now, look.upcoming) or self._was_locked_out:
            pause = min(pause, _SOON)
        if look.upcoming:
            pause = min(
                pause, (look.upcoming - look.now).total_seconds() - (monotonic() - looked_at)
            )
        return 0 if self.has_changed else max(pause, 0)

    def _serve(self, look: Look, sweeps: list[Sweep]) -> bool:
        """One batch from each lane that has work. Tells whether any has more."""
        has_unsent = look.has_lapsed_fires or self._has_leftovers
        if not (look.due or has_unsent or self.factories.is_open):
            return False
        self._outbox.sender.connect()  # While the broker is failing, nothing is claimed.
        has_more = False
        if has_unsent:
            is_settled = self._presence.seconds_in_touch >= REPORT_GRACE.total_seconds()
            own = self._has_leftovers and (is_settled or not self._presence.has_lost_touch)
            claim = self._claimer.unsent(self._batch, own=own, lapsed=is_settled)
            self._has_leftovers &= bool(claim.messages) or not own
            has_more = self._send(claim) > 0
        for sweep in (*sweeps, *self._factory_sweeps):
            queue, with_factory = sweep.lane
            if queue not in look.due or self.is_stopping:
                continue
            if with_factory and not self.factories.has_room(self._batch):
                continue
            with self._database.connect() as link:
                without = self._full_actors if queue == "once" else ()
                rows = sweep.next_rows(link, look.now, self._batch, without)
            has_more |= sweep.has_more
            if rows and queue == "once":
                self._send(self._claimer.one_offs(rows))
            elif rows:
                rows = [row for row in rows if row.payload_factory not in self._missing_factories]
                self._fire(
                    queue, plan_rows(self._runtime, self.declarations, rows, look.now, self._batch)
                )
        if self.factories.is_open and not self.is_stopping and not self._runtime.clock:
            self.factories.wait(_GATHER, for_all=True)
            self.harvest()
        return has_more

    def _fire(self, queue: Queue, plans: list[Plan]) -> None:
        unfunded = [p for p in plans if p.row.payload_factory and p.owed and p.owed.slots]
        self.factories.offer(unfunded)
        if unfunded:
            plans = [plan for plan in plans if not (plan.owed and plan.owed.slots)]
        if plans:
            self._send(self._claimer.slots(queue, plans))

    def harvest(self) -> None:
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
            for lane in _FACTORY_LANES:
                is_backfill = lane.queue == "backfills"
                if own := [plan for plan in plans if bool(plan.row.backfill_of) == is_backfill]:
                    self._send(act(lane.queue, own))

    def _send(self, claim: Claim) -> int:
        """Publishes, settles and reports a claim. Counts the fires that left the outbox."""
        self.has_changed |= claim.has_changed
        self._was_locked_out |= claim.was_locked_out
        self._full_actors.update(claim.full_actors)
        try:
            if not claim.messages:
                return 0
            started = time.monotonic()
            published = self._outbox.deliver(claim.messages, claim.leased_at, claim.report)
            done = len(published.sent) + len(published.refused)
            # What is held up waits out its lease, so that it does not slow every tick.
            is_held_up = isinstance(published.outage, HeldUp)
            self._has_leftovers |= done < len(claim.messages) and not is_held_up
            self._outbox.settle()
        finally:
            self._reporter.emit(claim.report)
        if is_held_up:
            logger.error("A fire will be sent later. %s", published.outage)
        elif published.outage:
            raise published.outage
        if done:
            # A slow transport gets batches that it can finish well inside their lease.
            per_second = int(done / max(time.monotonic() - started, 1e-6))
            is_slow = per_second < done
            self._batch = (
                max(_SMALLEST_BATCH, per_second) if is_slow else min(BATCH, 2 * self._batch)
            )
            self.has_changed = True
        return done

    def _new_sweeps(self, lanes: tuple[Lane, ...]) -> list[Sweep]:
        timeout = self._runtime.settings.pending_timeout
        return [Sweep(lane, self._presence.share, timeout) for lane in lanes]
