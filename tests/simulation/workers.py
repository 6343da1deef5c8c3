"""A worker's steps: the real guard, with what Celery does around it."""

from contextlib import contextmanager, suppress

from celery_taskq_beat import StoreUnavailable
from celery_taskq_beat.model import RUN_LEASE
from celery_taskq_beat.rules.attempts import Outcome, attempt_of
from celery_taskq_beat.worker.consumer_reports import ConsumerReports
from tests.simulation.broker import QUEUE
from tests.simulation.faults import Blocked, Crash
from tests.simulation.promises import Run


class Worker:
    def __init__(self, world, number):
        self.process = ("worker", number)
        self.held = []  # runs whose end is not recorded yet
        self._world = world
        self._guard = world.rig.guards[number]
        self.prefetched = []
        self._connect()

    def start(self, step):
        broker = self._world.broker.queue
        if broker:
            message = broker.pop(step.message % len(broker))
            broker += [message] * step.stays_in_broker
            self._start(message, step.fault)

    def prefetch(self, step):
        broker = self._world.broker
        if broker.queue:
            self.prefetched.append(broker.queue.pop(step.message % len(broker.queue)))
            broker.delivered.append(self.prefetched[-1])

    def finish(self, step):
        if self.held:
            self._finish(self.held[step.run % len(self.held)], step.ending, step.fault)

    def work(self, step):
        broker = self._world.broker
        broker.delivered = [each for each in broker.delivered if each not in self.prefetched]
        messages, self.prefetched, broker.queue = self.prefetched + broker.queue, [], []
        for message in messages:
            self._start(message)
        for run in self.held[:] if step.finishes else ():
            self._finish(run, "succeeded")

    def die(self, acks_late):
        for run in self.held:
            run.is_cut_off = True
            self._world.broker.queue += [run.message] * acks_late
        self._world.promises.dropped |= {message.fire.id for message in self.prefetched}
        self._world.promises.has_had_a_death = True
        self.held, self.prefetched = [], []
        self._connect()

    def report(self):
        self._reports.take_stock([QUEUE], [message.fire.id for message in self.prefetched])
        with self._turn():
            self._guard.report(self._reports)

    def _connect(self):
        self._reports = ConsumerReports(self._guard.name, self._world.rig.clock.monotonic)
        self._reports.connect([QUEUE])

    def renew(self):
        with self._turn():
            self._guard.renew([run.attempt for run in self.held])
            for run in self.held:
                run.renewed_at = self._world.now

    def note_lapses(self):
        for run in self.held:
            run.is_cut_off |= self._world.now - run.renewed_at > RUN_LEASE

    def _start(self, message, fault=None):
        world, action, began = self._world, None, len(self._world.times) - 1
        attempt = attempt_of(message.headers, message.fire.task_id, message.retries)
        with self._turn(fault):
            verdict = self._guard.start(attempt)
            action = verdict.action
        if action == "run":
            times = world.times[began:]
            run = Run(message, attempt, min(times), is_cut_off=max(times) - min(times) > RUN_LEASE)
            world.promises.note_start(run)
            self.held.append(run)
        elif action in ("wait", None):  # It was never acknowledged.
            world.broker.queue.append(message)

    def _finish(self, run, ending, fault=None):
        if run.ending is None:
            run.ending = ending
            if ending == "retrying":  # Celery sends the retry before the guard hears of it.
                retry = run.message._replace(retries=run.message.retries + 1)
                self._world.broker.queue.append(retry)
        with self._turn(fault):
            self._guard.finish(run.attempt, Outcome(run.ending))
            self.held.remove(run)

    @contextmanager
    def _turn(self, fault=None):
        try:
            with self._world.faults.turn(self.process, fault), suppress(Blocked, StoreUnavailable):
                yield
        except Crash:
            self.die(acks_late=True)
