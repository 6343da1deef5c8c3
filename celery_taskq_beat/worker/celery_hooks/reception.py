"""Receives the messages of fires in the worker's main process, and holds what they share.

Celery's objects are for Celery's own thread. The keeper's thread reaches them through `post`,
which queues a call and wakes that thread with a byte on a socket.
"""

import atexit
import logging
import queue
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from hashlib import blake2b
from typing import Any

from celery.bootsteps import RUN
from celery.exceptions import InvalidTaskError, NotRegistered
from celery.utils.imports import symbol_by_name
from celery.worker import state
from kombu.exceptions import ContentDisallowed, DecodeError

from celery_taskq_beat.model.headers import POLLER
from celery_taskq_beat.rules import healing
from celery_taskq_beat.rules.attempts import Attempt, Outcome, Submission, attempt_of, bound_task
from celery_taskq_beat.rules.starting import Verdict
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.worker import follow_ups
from celery_taskq_beat.worker.celery_hooks import prefork
from celery_taskq_beat.worker.celery_hooks.chord_poller import polled_headers
from celery_taskq_beat.worker.celery_hooks.fast_path import FastPath
from celery_taskq_beat.worker.celery_hooks.redis_acks import RedisAcks
from celery_taskq_beat.worker.celery_hooks.request import FireRequest
from celery_taskq_beat.worker.celery_hooks.waiting import ROUTED, WaitingRoom
from celery_taskq_beat.worker.guard import Guard
from celery_taskq_beat.worker.keeper import UNUSED, Keeper, Ticket
from celery_taskq_beat.worker.outcomes import describe

logger = logging.getLogger(__name__)


class Reception:
    def __init__(self, consumer: Any) -> None:
        self.consumer = consumer
        self.queue = ""  # of the message that is being received
        self.unstarted: dict[FireRequest, None] = {}
        self.jobs: dict[FireRequest, Any] = {}  # in the prefork pool's hands
        guard = Guard(Runtime.of(consumer.app), consumer.hostname)
        self.keeper = Keeper(guard)
        self.keeper.start(forks=consumer.pool.uses_semaphore)
        self.waiting = WaitingRoom(consumer, self.keeper)
        # Celery then offers a request only when a process is free, and on its event loop.
        self.waits_on_loop = bool(consumer.hub and consumer.pool.uses_semaphore)
        self.acks: RedisAcks | None = None
        self.fast_path: FastPath | None = None
        if (statement := guard.nonblocking_batch()) and self.waits_on_loop:
            self.fast_path = FastPath(consumer, self.keeper, statement, self.post)
        else:
            guard.prepared = statement
        if not consumer.pool.uses_semaphore:
            self.keeper.share_among(consumer.pool.limit or 1)
        self.submit = (self.fast_path or self.keeper).submit
        if self.waits_on_loop:
            prefork.watch_exits(consumer.pool, self.jobs.values())
            consumer.ensure_connected = partial(self._reconnect, consumer.ensure_connected)
        self._posts: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._is_waking = False
        self._loop_thread = threading.get_ident()
        # A batch wakes many greenlets at once, and Redis has too few connections for their acks.
        self.replying = threading.RLock()
        self._report_timer: Any = None
        self._started = 0  # tasks, as of the latest report
        self._wake_reader, self._wake_writer = socket.socketpair()
        if not consumer.hub:  # Under gevent and eventlet, this is a greenlet.
            threading.Thread(target=self._read_forever, name="taskq-answers", daemon=True).start()
        atexit.register(self.keeper.flush)

    def start(self) -> None:
        if self.consumer.hub:
            self.consumer.hub.add_reader(self._wake_reader, self._read_posts)
        if self.fast_path:
            self.fast_path.start()
        self.acks = RedisAcks.of(self.consumer)
        self.waiting.start()
        self.keeper.reports.connect(self._queues())
        # Beat must know this worker before it takes a message, which its death could lose.
        self.keeper.flush()
        period = healing.ROUND.total_seconds()
        self._report_timer = self.consumer.timer.call_repeatedly(period, self._note_holdings)

    def stop(self) -> None:
        """The worker is stopping, or has lost its broker, which will deliver these again."""
        self._report_timer.cancel()
        if not self.is_stopping:  # One that stops keeps its messages until its tasks have ended.
            self.keeper.reports.disconnect("cut off")
        requests, self.unstarted = self.unstarted, {}
        for request in tuple(requests):
            request.is_abandoned = True
        if self.fast_path:
            self.fast_path.stop()
        if self.waits_on_loop:
            self.keeper.flush()
            self._make_posted_calls()  # Claims that were granted too late are given back.
        for job in self.jobs.values():  # all of them first, since one process can hold several
            prefork.list_again(job)
        for request, job in tuple(self.jobs.items()):
            prefork.read_results(self.consumer.pool, job)
            if request in self.jobs and not prefork.keep_if_running(self.consumer.pool, job):
                request.settle(UNUSED if prefork.never_started(job) else Outcome("lost"))
        self.flush()
        self.waiting.stop()
        if self.acks:
            self.acks.stop()

    def leave(self) -> None:
        """The pool has stopped too."""
        # Celery stops a crashed worker while it handles the error. A message may have been dropped.
        has_crashed = isinstance(sys.exception(), Exception)
        self.keeper.reports.disconnect("cut off" if has_crashed else "left")
        self.keeper.outwait_outage()

    def _reconnect(self, connect: Callable[[Any], Any], connection: Any) -> Any:
        """Celery reads no results while it waits for its broker, so fires would stay `running`."""
        retry = connection.ensure_connection

        def retry_reading(*args: Any, callback: Callable[[], None], **kwargs: Any) -> Any:
            def between_tries() -> None:
                for job in tuple(self.jobs.values()):
                    prefork.read_results(self.consumer.pool, job)
                callback()

            return retry(*args, callback=between_tries, **kwargs)

        connection.ensure_connection = retry_reading
        try:
            return connect(connection)
        finally:
            del connection.ensure_connection

    def flush(self) -> None:
        self.keeper.flush()
        self.waiting.send_replies()

    @property
    def is_stopping(self) -> bool:
        return bool(self.consumer.blueprint.state != RUN)

    def post(self, call: Callable[..., object], *args: Any) -> None:
        """Has Celery's own thread make the call."""
        self._posts.append((call, args))
        self._wake()

    def call_on_loop(self, call: Callable[..., object], *args: Any) -> None:
        """As `post`, but at once if this is Celery's own thread."""
        if threading.get_ident() == self._loop_thread:
            call(*args)
        else:
            self.post(call, *args)

    def _wake(self) -> None:
        if not self._is_waking:
            self._is_waking = True
            self._wake_writer.send(b".")

    def answer_box(self) -> tuple[Callable[[Verdict], object], Callable[[], Verdict]]:
        """A function for the keeper to answer with, and one that waits for that."""
        if self.consumer.pool.is_green:
            green: queue.Queue[Verdict] = queue.Queue()
            return partial(self.post, green.put), green.get
        box: queue.SimpleQueue[Verdict] = queue.SimpleQueue()
        return box.put, box.get

    def strategy_for(self, name: str) -> Callable[..., Any]:
        """The task's own strategy once more, with requests that become `FireRequest`s."""
        task, adopt = self.consumer.app.tasks[name], self._adopt
        usual = task.Request

        class Arriving(symbol_by_name(usual)):  # type: ignore[misc]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs)
                adopt(self, fire_class(type(self)))

        # Celery derives a class from the task's, and ours must override that one's methods.
        fire_class: Any = cache(lambda derived: type("Request", (FireRequest, derived), {}))
        follow_ups.follow(task)
        task.Request = Arriving
        try:
            return partial(self._handle, task.start_strategy(self.consumer.app, self.consumer))
        finally:
            task.Request = usual

    def may_fail(self, message: Any, error: Exception) -> bool:
        """Records a message that cannot become a request. False if it is a duplicate."""
        headers = message.headers
        attempt = attempt_of(headers, headers.get("id"), headers.get("retries"))
        if attempt is None:
            return True
        error = NotRegistered(headers.get("task")) if isinstance(error, KeyError) else error
        outcome = Outcome("failed", describe(error, self.keeper.guard.runtime.settings))
        answer, wait = self.answer_box()
        self.keeper.submit(Ticket(Submission(attempt, outcome), answer))
        action = wait().action
        if action == "drop":
            message.ack_log_error(logger, self.consumer.connection_errors)
        elif action == "wait":
            self.keeper.report(attempt, outcome)
        return action != "drop"

    @property
    def _is_solo(self) -> bool:
        """The solo pool runs each task as it arrives, and reads no message meanwhile."""
        return type(self.consumer.pool).__module__.endswith(".solo")

    def _queues(self) -> list[str]:
        return [each.name for each in self.consumer.task_consumer.queues]

    def _note_holdings(self) -> None:
        started_before, self._started = self._started, state.all_total_count[0]
        was_busy = self._started != started_before or bool(state.active_requests)
        held = [request.attempt.fire_id for request in tuple(self.unstarted)]
        is_complete = not (self._is_solo and was_busy)
        self.keeper.reports.take_stock(self._queues(), held, is_complete=is_complete)

    def _handle(
        self, strategy: Callable[..., Any], message: Any, *args: Any, **kwargs: Any
    ) -> None:
        try:
            strategy(message, *args, **kwargs)
        except (InvalidTaskError, ContentDisallowed, DecodeError) as error:
            if self.may_fail(message, error):
                raise

    def _adopt(self, request: Any, fire_class: type) -> None:
        is_routed = request.request_dict.pop(ROUTED, False) or request.delivery_info["exchange"]
        if attempt := _attempt_in(request):
            if is_routed and not _was_rejected(request.request_dict):
                attempt = attempt.anew(blake2b(self.queue.encode(), digest_size=5).hexdigest())
            request.__class__ = fire_class
            request.arrive(self, attempt)

    def _read_posts(self) -> None:
        """Errors must reach Celery's loop, as a posted call may start a task that is no fire."""
        self._wake_reader.recv(1024)
        self._is_waking = False
        self._make_posted_calls()

    def _make_posted_calls(self) -> None:
        try:
            while self._posts:
                call, args = self._posts.popleft()
                call(*args)
        finally:
            if self._posts:
                self._wake()

    def _read_forever(self) -> None:
        while True:
            try:
                self._read_posts()
            except Exception:
                logger.exception("The store's answer about a fire could not be acted on.")


def _attempt_in(request: Any) -> Attempt | None:
    headers = request.request_dict
    if request.type != POLLER or not (polled := polled_headers(request.message)):
        return attempt_of(headers, request.id, headers.get("retries"))
    # Each copy of a chord brings a poller with an id of its own.
    attempt = attempt_of(polled, bound_task(polled) or "", headers.get("retries"))
    if attempt and attempt.member:
        member = attempt.member._replace(id=str(request.args[0])[:36], is_aside=True)
        return attempt._replace(member=member)
    return attempt


def _was_rejected(headers: dict[str, Any]) -> bool:
    """A dead letter is in another queue, but it is no broadcast."""
    deaths = headers.get("x-death")
    return isinstance(deaths, list) and any(death.get("reason") == "rejected" for death in deaths)
