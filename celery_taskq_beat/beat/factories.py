"""Runs payload factories on threads, under the tick's budget.

A round is one funded budget. It opens when work arrives, and closes when every call has ended,
been cut short or been deferred. The tick goes on with other fires meanwhile.
"""

import pkgutil
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from celery_taskq_beat.errors import FactoryFailed
from celery_taskq_beat.model import Call, values
from celery_taskq_beat.model.rows import Identity
from celery_taskq_beat.rules.claims import Plan
from celery_taskq_beat.rules.factory_budget import Budget, Grant
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.schedules.factory_calls import FactoryCall, FactoryMissing
from celery_taskq_beat.threads import in_background


@dataclass
class Harvest:
    ready: list[Plan] = field(default_factory=list)  # each with its call, or its error
    missing: list[Plan] = field(default_factory=list)  # the factory cannot be imported
    deferred: list[Plan] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.ready or self.missing or self.deferred)


@dataclass(eq=False)
class _Flight:
    """A call that has started. It may outlive its grant, since threads cannot be stopped."""

    plan: Plan
    call: FactoryCall
    started: float
    grant: Grant
    ends: float
    result: Plan | None = None
    is_missing: bool = False
    is_struck: bool = False


class Factories:
    def __init__(self, runtime: Runtime, lazy_calls: Mapping[Identity, Call]) -> None:
        settings = runtime.settings
        self._budget = Budget(
            settings.tick_deadline.total_seconds(), settings.payload_factory_timeout.total_seconds()
        )
        self._runtime = runtime
        self._lazy_calls = lazy_calls
        self._resolve = cache(pkgutil.resolve_name)  # for one round; it costs more than most calls
        self._concurrency = settings.factory_concurrency
        self._time = runtime.monotonic
        self._changed = threading.Condition()
        self._opened: float | None = None
        self._queue: deque[Plan] = deque()
        self._offered: set[tuple[int | None, int, int]] = set()
        self._flights: dict[int, _Flight] = {}  # by schedule
        self._funded: set[_Flight] = set()
        self._harvest = Harvest()

    @property
    def is_open(self) -> bool:
        return self._opened is not None

    def has_room(self, batch_size: int) -> bool:
        """Rows that could only be deferred are better left unread until the next round."""
        if self._opened is None:
            return True
        has_budget = self._budget.grant(self._time() - self._opened) is not None
        return has_budget and len(self._queue) < batch_size

    def offer(self, plans: Sequence[Plan]) -> None:
        with self._changed:
            for plan in plans:
                if (
                    key := (plan.row.backfill_of, plan.row.id, plan.row.version)
                ) not in self._offered:
                    self._offered.add(key)
                    self._queue.append(plan)
            if self._queue:
                now = self._time()
                self._opened = now if self._opened is None else self._opened
                self._fill(now)

    def wait(self, seconds: float, *, for_all: bool = False) -> bool:
        """Until there is something to collect, or nothing left to run. False if time ran out."""
        with self._changed:
            return self._changed.wait_for(
                lambda: not self._funded or (bool(self._harvest) and not for_all), seconds
            )

    def seconds_to_next_expiry(self) -> float:
        with self._changed:
            return max(0.0, min((f.ends - self._time() for f in self._funded), default=0.0))

    def collect(self) -> Harvest:
        with self._changed:
            now = self._time()
            for flight in [flight for flight in self._funded if flight.ends <= now + 1e-6]:
                self._cut_short(flight)
            self._fill(now)
            if not self._funded:
                self._opened = None
                self._offered.clear()
                self._resolve.cache_clear()
            harvest, self._harvest = self._harvest, Harvest()
            return harvest

    def abandon(self) -> None:
        """After an outage, what was planned is stale. Calls in flight run to their end unheard."""
        with self._changed:
            self._queue.clear()
            self._funded.clear()
            self.collect()

    def _fill(self, now: float) -> None:
        while flight := self._next_flight(now):
            in_background(self._runtime.app, "factory", self._work, flight)

    def _work(self, flight: _Flight | None) -> None:
        while flight:
            row, owed = flight.plan[:2]
            try:
                call, payload = flight.call.run()
                result = Plan(row, owed, payload, call)
            except FactoryFailed as error:
                result = Plan(row, owed, error=values.cause(error))
                flight.is_missing = isinstance(error, FactoryMissing)
            with self._changed:
                now = self._time()
                if flight in self._funded and now > flight.ends + 1e-6:
                    self._cut_short(flight)
                flight.result = result
                if flight in self._funded:
                    self._funded.remove(flight)
                    self._reap(flight, flight.plan)
                flight = self._next_flight(now)
                if not self._funded or len(self._harvest.ready) <= 1:
                    self._changed.notify_all()

    def _next_flight(self, now: float) -> _Flight | None:
        """Deals with queued plans until one needs a thread."""
        while self._queue and len(self._funded) < self._concurrency:
            assert self._opened is not None
            plan = self._queue.popleft()
            assert plan.owed is not None
            grant = self._budget.grant(now - self._opened)
            earlier = self._flights.get(plan.row.schedule_id)
            running = earlier if earlier and earlier.result is None else None
            if running and (
                running.is_struck or now - running.started >= self._budget.factory_timeout
            ):
                self._fail(plan, running, "has not returned from an earlier call.")
            elif grant and earlier and not earlier.is_struck and _is_same_slot(earlier.plan, plan):
                # It was cut short last time. Its work is not done twice.
                if running:
                    earlier.plan, earlier.grant, earlier.ends = plan, grant, now + grant.seconds
                    self._funded.add(earlier)
                else:
                    self._reap(earlier, plan)
            elif grant is None or running:
                self._harvest.deferred.append(plan)
            else:
                call = FactoryCall(
                    self._runtime, plan.row, plan.owed.slots[0], self._lazy_calls, self._resolve
                )
                flight = _Flight(plan, call, now, grant, now + grant.seconds)
                self._flights[plan.row.schedule_id] = flight
                self._funded.add(flight)
                return flight
        return None

    def _reap(self, flight: _Flight, plan: Plan) -> None:
        assert flight.result is not None
        del self._flights[plan.row.schedule_id]
        pile = self._harvest.missing if flight.is_missing else self._harvest.ready
        pile.append(Plan(plan.row, plan.owed, *flight.result[2:]))

    def _cut_short(self, flight: _Flight) -> None:
        self._funded.remove(flight)
        if flight.call.is_held_up_by_another():
            del self._flights[flight.plan.row.schedule_id]
            flight.call.cancel()
            self._harvest.deferred.append(flight.plan)
        elif flight.grant.is_full:
            self._fail(flight.plan, flight, f"did not return within {flight.grant.seconds:g} s.")
        else:
            self._harvest.deferred.append(flight.plan)

    def _fail(self, plan: Plan, flight: _Flight, cause: str) -> None:
        flight.is_struck = True
        flight.call.cancel()
        self._harvest.ready.append(plan._replace(error=values.cause(flight.call.failure(cause))))


def _is_same_slot(earlier: Plan, plan: Plan) -> bool:
    assert earlier.owed is not None and plan.owed is not None
    is_same_row = (earlier.row.id, earlier.row.version) == (plan.row.id, plan.row.version)
    return is_same_row and earlier.owed.slots == plan.owed.slots
