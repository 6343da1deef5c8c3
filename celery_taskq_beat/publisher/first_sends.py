"""Keeps, with its fire, what an `apply_async` override or a scheduler hook made of a call.

Such code may take a lock or open a monitor's check-in, so it must run once for a fire, however many
copies are sent. A fire is marked before that code runs, and the result is stored before any of it
reaches the broker. A mark with no result thus means that the sender died in between.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal

from celery_taskq_beat.errors import InvalidInput, UnreadablePayload
from celery_taskq_beat.model import Call, Outgoing
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import fires
from celery_taskq_beat.store.engine.database import Database

# Whether that code has not run, was cut off, or has finished. The `Call` then holds its result, in
# a form that only `overrides` reads.
FirstSend = Literal["untouched", "interrupted"] | Call

_MARK = b""


class FirstSends:
    def __init__(self, runtime: Runtime, database: Database) -> None:
        self._runtime = runtime
        self._database = database

    def begin(self, messages: Sequence[Outgoing]) -> dict[str, FirstSend]:
        """Marks the fires as started, and returns the state that each had before, by id."""
        with self._database.transaction() as link:
            stored = fires.read_first_sends(
                link, [each.fire.id for each in messages if each.copy > 1]
            )
            new = [each for each in messages if each.fire.id not in stored]
            fires.write_first_sends(link, [(each.fire.id, each.copy, _MARK) for each in new])
        return {each.fire.id: self._decoded(each, stored.get(each.fire.id)) for each in messages}

    def end(self, messages: Sequence[Outgoing], changes: Mapping[str, FirstSend]) -> None:
        rows = [
            (each.fire.id, each.copy, self._encoded(changes[each.fire.id]))
            for each in messages
            if each.fire.id in changes
        ]
        if rows:
            with self._database.transaction() as link:
                fires.write_first_sends(link, rows)

    def _encoded(self, first: FirstSend) -> bytes | None:
        if isinstance(first, Call):
            with suppress(InvalidInput):  # It is over the size limit, say.
                return self._runtime.codec.encode(first)
        return None if first == "untouched" else _MARK

    def _decoded(self, message: Outgoing, stored: bytes | None) -> FirstSend:
        if stored:
            with suppress(UnreadablePayload):
                return self._runtime.codec.decode(message.fire.actor, stored)
        return "untouched" if stored is None else "interrupted"
