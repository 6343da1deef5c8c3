"""Carries parcels over any kombu transport, one at a time."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kombu import Connection
from kombu.exceptions import EncodeError
from kombu.transport.virtual import NotEquivalentError
from kombu.utils.json import dumps

from celery_taskq_beat.model import BROKER_TIMEOUT
from celery_taskq_beat.publisher.failures import HeldUp, malformed, outage_of, reason_of
from celery_taskq_beat.publisher.recorder import Parcel

TIMEOUT = BROKER_TIMEOUT.total_seconds()
# What a message that cannot be put on the wire raises.
MALFORMED = (EncodeError, TypeError, ValueError, RecursionError)
# A message that fails on one new connection after another may be at fault itself, by its size say.
SUSPECT_COPY = 3
UNROUTABLE = "No queue is bound to the exchange {0.exchange!r} for the key {0.routing_key!r}."


@dataclass
class Setbacks:
    """What has gone wrong for some fires of a batch. It outlasts a connection that is closed."""

    # By `id`, each queue or exchange that could not be declared, and the refusal if there was one.
    undeclared: dict[int, tuple[Any, str | None]] = field(default_factory=dict)
    held_up: HeldUp | None = None  # why a fire that was not refused has to wait

    def hold_up(self, what: str, error: Exception) -> None:
        self.held_up = HeldUp(*outage_of(what, error).args)


class Broker:
    """One open connection. Its methods mark parcels confirmed or refused, and raise on an outage.

    A batch is `begin`, then `add` for each fire with a `flush` now and then, and last `finish`.
    """

    buffer_size = 1  # fires between flushes
    is_blocked = False

    def __init__(self, connection: Connection) -> None:
        self.channel = connection.channel()
        self._connection_errors = connection.connection_errors
        self._declared: set[int] = set()
        self._declared_in_batch: set[int] = set()
        self._deadline = 0.0
        self._setbacks = Setbacks()

    def check(self, is_idle: bool) -> None:
        """Raises unless the broker would take messages. Only an idle one is worth a round trip."""

    def begin(self, deadline: float, setbacks: Setbacks) -> None:
        self._deadline, self._setbacks = deadline, setbacks
        self._declared_in_batch.clear()

    def add(self, parcels: list[Parcel], copy: int) -> None:
        if not self._declare_for(parcels):
            return
        for parcel in parcels:
            if self._is_late():
                return
            if parcel.refusal:
                continue
            try:
                if isinstance(parcel.message, dict):
                    dumps(parcel.message)  # the filesystem transport would leave an empty file
                self.channel.basic_publish(parcel.message, parcel.exchange, parcel.routing_key)
            except MALFORMED as error:
                parcel.refusal = malformed(error)
                return
            except Exception as error:
                parcel.refusal = self._refusal_of(error)
                if not parcel.refusal:
                    if copy < SUSPECT_COPY:
                        raise
                    self._setbacks.hold_up("The transport for one message", error)
                return
            parcel.is_confirmed = True

    def flush(self) -> None:
        """Writes what is buffered, or drops it if the deadline has passed."""

    def finish(self) -> None:
        self.flush()

    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def _declare_for(self, parcels: list[Parcel]) -> bool:
        """Declares all that a fire needs before any part of it is sent. False if it cannot go."""
        for parcel in parcels:
            for entity in parcel.declare:
                key = hash(entity)  # by kind and name, as in kombu's own cache
                if key in self._declared_in_batch:
                    continue
                if key not in self._declared or self._may_have_vanished(entity, parcel):
                    if self._is_late():
                        return False
                    if not self._try_declaring(entity, parcel) and parcel.is_task:
                        return False
                    self._declared.add(key)
                    self._declared_in_batch.add(key)
        return True

    def _try_declaring(self, entity: Any, parcel: Parcel) -> bool:
        """What fails is tried once a batch, since a failure may cost a new connection."""
        undeclared = self._setbacks.undeclared
        if id(entity) in undeclared:
            _, parcel.refusal = undeclared[id(entity)]
            return False
        is_declared = False
        try:
            is_declared = self._declare(entity, parcel)
        finally:
            if not is_declared:
                undeclared[id(entity)] = entity, parcel.refusal
        return is_declared

    def _may_have_vanished(self, entity: Any, parcel: Parcel) -> bool:
        """A virtual transport makes a queue as it writes to it, but never a binding."""
        return bool(parcel.exchange) or not entity.can_cache_declaration

    def _declare(self, entity: Any, parcel: Parcel) -> bool:
        try:
            entity.declare(channel=self.channel)
        except (NotEquivalentError, *MALFORMED) as error:
            parcel.refusal = reason_of(error)
            return False
        except Exception as error:
            parcel.refusal = self._refusal_of(error) or self._unknown_exchange(entity)
            if not parcel.refusal:
                if self._is_outage(error):
                    raise
                self._setbacks.hold_up(f"The queue {entity.name!r}", error)
            return False
        return True

    def _refusal_of(self, error: Exception) -> str | None:
        """The reason, if the error says that trying again would not help."""
        return None

    def _is_outage(self, error: Exception) -> bool:
        """Whether a declaration's error surely concerns every queue."""
        return isinstance(error, self._connection_errors)

    def _unknown_exchange(self, entity: Any) -> str | None:
        exchange = getattr(entity, "exchange", entity)
        if not exchange or exchange.type in self.channel.exchange_types:
            return None
        return f"This broker has no exchanges of the type {exchange.type!r}."


def redis_timeouts(given: Mapping[str, Any]) -> dict[str, Any]:
    """Options for redis-py that bound every call and never repeat a write."""
    names = ("socket_timeout", "socket_connect_timeout")
    bounded = {name: min(float(given.get(name) or TIMEOUT), TIMEOUT) for name in names}
    return {**bounded, "retry_on_timeout": False}
