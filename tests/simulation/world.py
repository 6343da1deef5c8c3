"""Beats, workers and a user on one real store, with a stand-in broker and a manual clock."""

import logging
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from unittest.mock import patch

from sqlalchemy import make_url

from celery_taskq_beat import Actor, StoreUnavailable, list_fires, list_scheduled
from celery_taskq_beat.beat.tick import Beat
from celery_taskq_beat.model import UNFINISHED
from celery_taskq_beat.publisher import BrokerUnavailable
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store.engine import dialects
from celery_taskq_beat.testing import ManualClock
from celery_taskq_beat.worker.guard import Guard
from tests.simulation import steps, user
from tests.simulation.broker import Broker
from tests.simulation.faults import Crash, Faults, Sender
from tests.simulation.promises import Message, Promises
from tests.simulation.workers import Worker
from tests.support.databases import ReusedStore, execute

START = datetime(2027, 3, 1, 11, 59, 50, tzinfo=UTC)
PENDING_TIMEOUT = 240
MOST_ROUNDS = 400
# The guard allows for a minute. Beyond it, a fire that had timed out passes for one that has not.
LONGEST_SETBACK = timedelta(seconds=59)


@contextmanager
def rig(app, url):
    """What stories share, since making it costs more than playing one."""
    store = ReusedStore(url)
    app.task(name="plain", shared=False)(_body)
    app.task(name="singleton", shared=False, base=Actor, singleton=True)(_body)
    with ExitStack() as stack:
        url = stack.enter_context(_impatient(url))
        app.conf.update(taskq_url=url, taskq_pending_timeout=PENDING_TIMEOUT)
        clock = ManualClock(START)
        Runtime(app, clock=clock).install()
        runtimes = [Runtime(app, clock=clock) for _ in range(steps.BEATS)]
        guards = [Guard(Runtime(app, clock=clock), f"worker-{n}", 30) for n in range(steps.WORKERS)]
        for each in (*guards, *(runtime.database for runtime in runtimes)):
            stack.callback(each.close)
        faults = stack.enter_context(Faults())
        yield SimpleNamespace(
            app=app, store=store, clock=clock, runtimes=runtimes, guards=guards, faults=faults
        )


def _body(token, made=False):
    """Never called: a run is the time between its `Start` and its `Finish`."""


@contextmanager
def _impatient(url):
    """The holder of a lock is in this same thread, so waiting for it would never end."""
    url = make_url(url)
    if url.get_backend_name() == "postgresql":
        for setting in ("lock_timeout = '5ms'", "synchronous_commit = off"):
            execute(url.render_as_string(False), f"ALTER DATABASE {url.database} SET {setting}")
        yield url
    elif url.get_backend_name() == "sqlite":
        yield url.update_query_dict({"timeout": "0"})
    else:  # The store sets this limit on each of its connections, whatever the URL says.
        with patch.object(dialects, "_lock_seconds", return_value=0):
            yield url


class World(logging.Handler):
    def __init__(self, rig, schedules):
        super().__init__(logging.ERROR)
        rig.store.clear()
        rig.clock.set(START - LONGEST_SETBACK)
        rig.faults.take_step = self.take
        self.rig = rig
        self.faults = rig.faults
        self.promises = Promises()
        self.broker = Broker()
        self.times = [START]  # all that the clock has shown
        self._beats = {}
        self._workers = [Worker(self, number) for number in range(steps.WORKERS)]
        for worker in self._workers:
            worker.report()
        rig.clock.advance(LONGEST_SETBACK)
        for worker in self._workers:
            worker.report()
        self._user = user.User(self, schedules)

    @property
    def now(self):
        return self.times[-1]

    def play(self, story):
        """Raises `Broken` unless every promise is kept."""
        logger = logging.getLogger("celery_taskq_beat")
        logger.addHandler(self)
        try:
            for step in story:
                self.take(step)
                self.promises.raise_if_broken()
            self._let_it_settle()
            self._user.note_suppressed()
            self.promises.check_all_done(self.history(), self.now)
            self.promises.raise_if_broken()
        finally:
            logger.removeHandler(self)
        return self

    def emit(self, record):
        """Beat survives any exception, and only logs it."""
        self.promises.require(not record.exc_info, "unexpected error", self.format(record))

    def take(self, step):
        """A process that is held in the middle of a step takes no other."""
        if isinstance(step, steps.Wait):
            self._wait(step)
        elif isinstance(step, steps.Forget | steps.Purge | steps.Unguarded):
            self._strike_broker(step)
        elif hasattr(step, "beat"):
            self._step_beat(step)
        elif hasattr(step, "worker"):
            worker = self._workers[step.worker]
            if self.faults.is_busy(worker.process):
                return
            if isinstance(step, steps.KillWorker):
                worker.die(step.acks_late)
            else:
                getattr(worker, type(step).__name__.lower())(step)
        elif not self.faults.is_busy(user.PROCESS):
            getattr(self._user, type(step).__name__.lower())(step)

    def observing(self):
        """For the model's own reads, which no fault strikes."""
        return self.faults.turn(("observer",))

    def history(self):
        with self.observing():
            return list(list_fires())

    def _wait(self, step):
        self._let_factories_end()
        if step.seconds < 0:
            earliest = max(self.times) - LONGEST_SETBACK
            self.rig.clock.set(max(self.now + timedelta(seconds=step.seconds), earliest))
        else:
            self.rig.clock.advance(step.seconds)
        self.times.append(self.rig.clock.now())
        for worker in self._workers:
            if not (step.workers_are_frozen or self.faults.is_busy(worker.process)):
                worker.report()
                if worker.held:
                    worker.renew()
            worker.note_lapses()

    def _strike_broker(self, step):
        broker, promises = self.broker, self.promises
        settled = {fire.id: fire.copy for fire in self.history() if fire.state == "sent"}
        if isinstance(step, steps.Forget):
            promises.has_had_amnesia = True
            gone = broker.forget(step.pushes)
            promises.dropped |= {message.fire.id for message in gone}
        elif isinstance(step, steps.Purge):
            gone, broker.queue = broker.queue, []
            for message in gone:
                promises.purged[message.fire.id] = settled.get(message.fire.id)
        elif broker.queue:
            message = broker.queue.pop(step.message % len(broker.queue))
            broker.has_stranger = True
            promises.ran_unguarded[message.fire.id] = settled.get(message.fire.id)

    def _step_beat(self, step):
        process = ("beat", step.beat)
        if self.faults.is_busy(process):
            return
        if step.beat not in self._beats:
            runtime = self.rig.runtimes[step.beat]
            sender = Sender(self.faults, self._deliver)
            self._beats[step.beat] = Beat(runtime, runtime.database, sender, None, self.broker)
        beat = self._beats[step.beat]
        self._let_factories_end()
        try:
            with self.faults.turn(process, step.fault):
                if isinstance(step, steps.Tick):
                    beat.tick()
                elif isinstance(step, steps.Harvest):
                    with suppress(StoreUnavailable, BrokerUnavailable):
                        beat.fire_factory_results()
                else:
                    self._beats.pop(step.beat).close()
        except Crash:
            self._beats.pop(step.beat, None)

    def _let_factories_end(self):
        """They run on real threads, whose pace must not change the story."""
        for beat in self._beats.values():
            assert beat.factories.wait(60)

    def _deliver(self, outgoing, headers):
        message = Message(outgoing.fire, outgoing.copy, outgoing.call.args[0], headers)
        self.promises.note_sent(message, max(self.times))
        return self.broker.push(message)

    def _let_it_settle(self):
        """No more faults. Time passes only when nothing else can happen."""
        self.take(steps.Wait(max(0, (max(self.times) - self.now).total_seconds())))
        rounds_of_waiting, seen = 0, None
        for _ in range(MOST_ROUNDS):
            for step in (steps.Tick(0), steps.Harvest(0), steps.Work(0, True), steps.Work(1, True)):
                self.take(step)
            self.promises.raise_if_broken()
            before, seen = seen, (len(self.promises.runs), self._user.owed_slots())
            if seen != before:
                continue
            if rounds_of_waiting == 30 or self._is_quiet(rounds_of_waiting):
                break
            rounds_of_waiting += 1
            self.take(steps.Wait(35))
        self.promises.require(not self.broker.queue, "stuck in the broker", *self.broker.queue[:1])

    def _is_quiet(self, rounds_of_waiting):
        unfinished = [fire for fire in self.history() if fire.state in UNFINISHED]
        if 35 * rounds_of_waiting > PENDING_TIMEOUT:  # These have stopped blocking others by now.
            unfinished = [fire for fire in unfinished if not self.promises.may_hang(fire)]
        return not (self.broker.queue or unfinished or list(list_scheduled()))
