"""Keeps one live connection to the broker, with a timeout on every call and no retry loop."""

import socket
import time
from contextlib import suppress
from typing import Any

from celery import Celery
from kombu import Connection

from celery_taskq_beat import compat
from celery_taskq_beat.publisher.broker import TIMEOUT, Broker, redis_timeouts
from celery_taskq_beat.publisher.failures import (
    BrokerUnavailable,
    OutageOrBug,
    broker_outage,
    outage_of,
)
from celery_taskq_beat.publisher.rabbitmq import RabbitBroker
from celery_taskq_beat.publisher.redis import RedisBroker
from celery_taskq_beat.publisher.sqs import SqsBroker

_IDLE_AFTER = 0.5  # seconds


class BrokerConnection:
    def __init__(self, app: Celery) -> None:
        self._app = app
        self._connection: Any = None
        self._broker: Broker | None = None
        self._answered_at = 0.0

    def open(self) -> Broker:
        """Reuses the open connection if it is alive, and else tries each failover URL once."""
        started = time.monotonic()
        self._connection = self._connection or self._new_connection()
        for _ in range(max(len(self._connection.alt), 1) + bool(self._broker)):
            try:
                is_idle = not self._broker or started - self._answered_at > _IDLE_AFTER
                self._broker = self._broker or self._connect()
                self._broker.check(is_idle)
            except Exception as error:
                outage = self.fail(error)
                if self._broker or time.monotonic() - started >= TIMEOUT:
                    break
            else:
                if is_idle:
                    self.note_answer()
                return self._broker
        raise outage from None

    def note_answer(self) -> None:
        self._answered_at = time.monotonic()

    def fail(self, error: Exception) -> OutageOrBug:
        outage = broker_outage(self._connection, error)
        # Keep a connection that RabbitMQ has blocked: it is told when the block ends. A new one
        # would accept another copy of each message, and then be blocked too.
        if not (self._broker and self._broker.is_blocked and type(error) is BlockingIOError):
            self.close()
            with suppress(Exception):
                self._connection.maybe_switch_next()
        return outage

    def close(self) -> None:
        """Skips the closing handshake, which a frozen broker would never answer."""
        self._broker = None
        if self._connection:
            with suppress(Exception):
                self._connection.collect(socket.getdefaulttimeout())

    def _new_connection(self) -> Connection:
        try:
            connection = self._app.connection_for_write()
        except (ImportError, KeyError) as error:
            raise outage_of("The broker's transport", error) from None
        except Exception as error:  # its text may quote a part of the password
            raise BrokerUnavailable(
                f"broker_url cannot be read ({type(error).__name__}). "
                "Check it, and percent-encode any special character in its password."
            ) from None
        compat.stop_wrapping_errors(connection)
        return connection

    def _connect(self) -> Broker:
        connection = self._connection
        connection.connect_timeout = min(connection.connect_timeout or TIMEOUT, TIMEOUT)
        transport = connection.transport
        options = connection.transport_options
        if transport.driver_type == "redis":
            options.update(redis_timeouts(options))
            if sentinel := options.get("sentinel_kwargs"):
                options["sentinel_kwargs"] = {**sentinel, **redis_timeouts(sentinel)}
        connection.ensure_connection(max_retries=0, reraise_as_library_errors=False)
        if transport.driver_name == "py-amqp":
            return RabbitBroker(connection)
        if transport.driver_type == "redis":
            return RedisBroker(connection)
        if transport.driver_type == "sqs":
            return SqsBroker(connection)
        return Broker(connection)
