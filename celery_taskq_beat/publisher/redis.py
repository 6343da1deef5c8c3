"""Carries parcels to Redis: one pipeline a flush, and in it one LPUSH a queue."""

from copy import copy as shallow_copy
from functools import cache
from itertools import count
from typing import Any, Self
from uuid import uuid4

from kombu import Connection

from celery_taskq_beat.publisher.broker import MALFORMED, UNROUTABLE, Broker
from celery_taskq_beat.publisher.failures import malformed
from celery_taskq_beat.publisher.recorder import Parcel
from celery_taskq_beat.values import printable

_PROBE_KEY = "_taskq.probe"
# Errors that concern one key. Any other concerns the server.
_REFUSALS = ("WRONGTYPE", "permissions to access")


_Command = tuple[str, tuple[Any, ...]]


class _CommandRecorder:
    """Stands for redis-py's client, or its pipeline, while kombu writes a message."""

    def __init__(self) -> None:
        self.commands: list[_Command] = []

    def lpush(self, *args: Any) -> None:
        self.commands.append(("lpush", args))

    def publish(self, *args: Any) -> None:
        self.commands.append(("publish", args))

    def pexpire(self, *args: Any) -> None:
        self.commands.append(("pexpire", args))

    def pipeline(self) -> Self:
        return self

    def execute(self) -> None:
        """The commands go out with the next flush."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass


class RedisBroker(Broker):
    buffer_size = 500

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._client = self.channel.Client(connection_pool=self.channel.pool)
        # kombu would read an exchange's bindings from the server for every message.
        self._bindings = self.channel.get_table = cache(self.channel.get_table)
        # As unique as kombu's UUID a message, at a tenth of the cost.
        tag = f"{str(uuid4())[:24]}{{:012x}}"
        self.channel._next_delivery_tag = map(tag.format, count()).__next__
        # Messages are written by a twin of the channel, whose client only records. Declarations
        # and lookups stay with the channel itself, and reach the server at once.
        self._recorder = _CommandRecorder()
        twin = shallow_copy(self.channel)
        twin.conn_or_acquire = self._recorder.pipeline
        self.channel._put, self.channel._put_fanout = twin._put, twin._put_fanout
        self._buffer: list[tuple[Parcel, list[_Command]]] = []

    def check(self, is_idle: bool) -> None:
        if is_idle:
            try:
                # A write that changes nothing: a full or read-only server still answers PING.
                self._client.lpushx(_PROBE_KEY, "")
            except self.channel.ResponseError as error:
                if "permission" not in str(error) and "unknown command" not in str(error):
                    raise

    def begin(self, deadline: float) -> None:
        super().begin(deadline)
        self._bindings.cache_clear()
        state = self.channel.state
        if state.bindings:  # kombu writes no binding that it remembers, even if Redis has lost it
            state.bindings.clear()
            for exchange in state.exchanges.values():
                exchange["table"].clear()

    def add(self, parcels: list[Parcel], copy: int) -> None:
        if not self._declare_for(parcels):
            return
        ready = []
        for parcel in parcels:
            commands: list[_Command] = []
            self._recorder.commands = commands
            try:
                self.channel.basic_publish(parcel.message, parcel.exchange, parcel.routing_key)
            except MALFORMED as error:
                parcel.refusal = malformed(error)
            else:
                if not commands and parcel.needs_queue:
                    parcel.refusal = UNROUTABLE.format(parcel)
            if parcel.refusal and parcel.is_task:
                return
            ready.append((parcel, commands))
        self._buffer += ready

    def flush(self) -> None:
        buffer, self._buffer = self._buffer, []
        pushes: dict[str, tuple[list[Parcel], list[str]]] = {}
        others = []
        for parcel, commands in buffer:
            for name, args in commands:
                if name == "lpush":
                    owners, bodies = pushes.get(args[0]) or pushes.setdefault(args[0], ([], []))
                    owners.append(parcel)
                    bodies.append(args[1])
                else:
                    others.append(([parcel], name, args))
        merged = [(owners, "lpush", (key, *bodies)) for key, (owners, bodies) in pushes.items()]
        merged += others
        pipeline = self._client.pipeline(transaction=False)
        for _, name, args in merged:
            getattr(pipeline, name)(*args)
        if self._is_late():
            return
        replies = pipeline.execute(raise_on_error=False)
        for parcel, _ in buffer:
            parcel.is_confirmed = True
        outage = None
        for (owners, _, _), reply in zip(merged, replies, strict=True):
            if isinstance(reply, Exception):
                refusal = _refusal(reply)
                outage = outage if refusal else reply
                for parcel in owners:
                    parcel.is_confirmed, parcel.refusal = False, refusal
        if outage:
            raise outage

    def _declare(self, entity: Any, parcel: Parcel) -> bool:
        self._bindings.cache_clear()
        try:
            return super()._declare(entity, parcel)
        except self.channel.ResponseError as error:
            parcel.refusal = _refusal(error)
            if not parcel.refusal:
                raise
            return False


def _refusal(error: Exception) -> str | None:
    text = str(error)
    is_refusal = any(sign in text for sign in _REFUSALS)
    return printable(f"Redis refused the queue: {text}") if is_refusal else None
