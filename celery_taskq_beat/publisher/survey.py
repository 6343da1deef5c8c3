"""Asks the broker what it still has, and who consumes from it."""

import math
import os
import socket
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Protocol

from amqp.exceptions import ChannelError, NotFound
from celery import Celery

from celery_taskq_beat.publisher.broker import Broker, redis_timeouts
from celery_taskq_beat.publisher.connection import BrokerConnection
from celery_taskq_beat.publisher.rabbitmq import RabbitBroker
from celery_taskq_beat.publisher.redis import RedisBroker
from celery_taskq_beat.rules.healing import Copy, Survey

_SECONDS_TO_ANSWER = 1.0
_WITNESS_SECONDS = 1800  # after which RabbitMQ deletes a witness queue that nobody uses


class Surveyor(Protocol):
    """Each call raises `BrokerUnavailable` if it gets no answer."""

    def survey(self, queues: Collection[str], guarded_workers: int) -> Survey: ...

    def forgotten(self, receipts: Collection[str]) -> set[str]:
        """The receipts that the broker has lost, and with them their messages."""

    def taken(self) -> set[Copy]:
        """The messages that a worker has fetched, and that the broker will not redeliver soon."""

    def close(self) -> None: ...


class BrokerSurveyor:
    """Asks Redis or RabbitMQ, on a connection of its own. Other transports give empty answers."""

    def __init__(self, app: Celery) -> None:
        self._app = app
        self._connection = BrokerConnection(app)
        self._witness = f"{app.conf.task_default_queue}.taskq.{socket.gethostname()}.{os.getpid()}"
        self._witnessed_at = -math.inf
        self._may_have_witness = True

    def survey(self, queues: Collection[str], guarded_workers: int) -> Survey:
        with self._broker() as broker:
            if isinstance(broker, RedisBroker):
                return self._survey_redis(broker, queues, guarded_workers)
            if not isinstance(broker, RabbitBroker):
                return Survey(frozenset())
            counts = {queue: _messages_and_consumers(broker, queue) for queue in queues}
            return Survey(
                frozenset(queue for queue, (messages, _) in counts.items() if not messages),
                {queue: consumers for queue, (_, consumers) in counts.items()},
                was_wiped=self._is_witness_gone(broker),
            )

    def forgotten(self, receipts: Collection[str]) -> set[str]:
        with self._broker() as broker:
            return broker.forgotten(receipts) if isinstance(broker, RedisBroker) else set()

    def taken(self) -> set[Copy]:
        with self._broker() as broker:
            return broker.unacknowledged_copies() if isinstance(broker, RedisBroker) else set()

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _broker(self) -> Iterator[Broker]:
        broker = self._connection.open()
        try:
            yield broker
        except Exception as error:
            raise self._connection.fail(error) from None
        self._connection.note_answer()

    def _is_witness_gone(self, broker: RabbitBroker) -> bool:
        """Whether RabbitMQ has lost all its data since the last survey.

        The witness is an empty durable queue that only this beat uses. It vanishes in a wipe, but
        not when somebody deletes a task queue on purpose.
        """
        if not self._may_have_witness:
            return False
        now, is_gone = time.monotonic(), False
        try:
            if now < self._witnessed_at + _WITNESS_SECONDS / 2:
                try:
                    broker.channel.queue_declare(self._witness, passive=True)
                except NotFound as error:
                    is_gone = _is_deleted(error)
            expiry = {"x-expires": 1000 * _WITNESS_SECONDS}
            broker.channel.queue_declare(
                self._witness, durable=True, auto_delete=False, arguments=expiry
            )
            self._witnessed_at = now
        except ChannelError as error:
            self._may_have_witness = isinstance(error, NotFound)  # Only its node is down.
        return is_gone

    def _survey_redis(self, broker: RedisBroker, queues: Collection[str], guarded: int) -> Survey:
        empty = frozenset(queue for queue in queues if broker.is_empty(queue))
        if not self._app.conf.worker_enable_remote_control:
            return Survey(empty, listeners=broker.count_polling_clients())
        listeners = broker.count_listeners(self._app.control.mailbox)
        answers = self._ask_for_queues(listeners) if listeners > guarded else None
        return Survey(empty, listeners=listeners, answers=answers)

    def _ask_for_queues(self, listeners: int) -> list[tuple[str, Collection[str]]]:
        timeouts = redis_timeouts(self._app.conf.broker_transport_options)
        with self._app.connection_for_write(transport_options=timeouts) as connection:
            mailbox = self._app.control.mailbox(connection)
            mailbox.producer_pool = None  # The app's own connections have no timeouts.
            replies = mailbox.multi_call(
                "active_queues", timeout=_SECONDS_TO_ANSWER, limit=listeners
            )
        return [
            (name, [queue["name"] for queue in queues])
            for reply in replies
            for name, queues in reply.items()
            if isinstance(queues, list)
        ]


def _messages_and_consumers(broker: RabbitBroker, queue: str) -> tuple[int, int]:
    try:
        _, messages, consumers = broker.channel.queue_declare(queue, passive=True)
    except ChannelError as error:
        return (0 if _is_deleted(error) else 1), 0
    return messages, consumers


def _is_deleted(error: ChannelError) -> bool:
    """A queue whose cluster node is down is "not found" too, and keeps its messages."""
    return isinstance(error, NotFound) and " - no " in str(error)
