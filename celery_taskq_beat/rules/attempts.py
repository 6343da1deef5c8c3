"""One delivery of one of a fire's tasks, as its headers describe it, and how it can end."""

import re
import secrets
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal, NamedTuple
from uuid import NAMESPACE_OID, uuid5

from celery_taskq_beat.model.headers import COPY, FIRE
from celery_taskq_beat.model.values import MAX_COUNT

# Names the one task that the other headers are meant for, as tasks may hand theirs to children.
BINDING = "taskq_task"

_FIRE_ID = re.compile(r"[\w-]{1,36}", re.ASCII)

# `requeued` comes back in the same turn, `retrying` in the next one. `ignored` ends a branch
# without an error. `replaced` lives on in other tasks. `unused` gives a claim back.
Ending = Literal[
    "succeeded", "failed", "revoked", "expired", "lost",
    "retrying", "requeued", "ignored", "replaced", "unused",
]  # fmt: skip


class Member(NamedTuple):
    """The place of a task that is claimed on a row of its own, as in a canvas."""

    id: str
    is_last: bool = False  # nothing of the canvas follows it
    ends: int = 1  # how many last tasks the canvas has
    pause: int = 0  # the longest countdown in the canvas, in seconds
    fire_task_id: str = ""
    actor: str = ""
    # It has no say in the fire's state: Celery's poller for a chord, a broadcast in a further
    # queue, or a further message that one run sends to itself.
    is_aside: bool = False


_MEMBER_KEYS = (*Member._fields[:-1], "is_poller")  # as 0.2.0 reads them


class Attempt(NamedTuple):
    fire_id: str
    copy: int
    turn: int  # how often the task had sent itself again. Celery's `retries` may say otherwise.
    token: str  # tells this claim from any other
    member: Member | None = None
    is_wary: bool = False  # it may not take over from a worker that has fallen silent
    may_restart: bool = True  # after a run that was cut off. Only `acks_late` asks for that.

    def anew(
        self, route: str | None = None, *, is_wary: bool = False, may_restart: bool = True
    ) -> "Attempt":
        """For another claim. A `route` stands for one of the queues that an exchange feeds.

        It is kept in the token, with the turn, so that the store knows them of the latest claim.
        """
        route = route or route_in(self.token)[0]
        token = f"{route}.{self.turn}.{_unique()[:14]}" if route else _unique()
        return Attempt(self.fire_id, self.copy, self.turn, token, self.member, is_wary, may_restart)

    def aside(self, seed: object) -> "Attempt":
        """The same delivery on a row of its own, which equal seeds share."""
        member = self.member or Member(self.fire_id)
        member_id = str(uuid5(NAMESPACE_OID, f"{member.id}/{seed}"))
        return self._replace(member=member._replace(id=member_id, is_aside=True))


class Outcome(NamedTuple):
    ending: Ending
    error: str | None = None
    resume_at: datetime | None = None  # when its retry or replacement is due
    # By the worker's clock, for an outcome that is recorded after the fact.
    started_at: datetime | None = None
    finished_at: datetime | None = None


class Submission(NamedTuple):
    """What a worker brings to the store: an attempt's outcome, or with none, its claim."""

    attempt: Attempt
    outcome: Outcome | None = None


def route_in(token: str | None) -> tuple[str | None, int]:
    """The route and the turn of a claim whose message came through a named exchange."""
    if not token or "." not in token:
        return None, 0
    route, turn, _ = token.split(".")
    return route, int(turn)


def binding(
    fire_id: str, task_id: str, member: Member | None = None, **more: object
) -> dict[str, Any]:
    place = member and dict(zip(_MEMBER_KEYS, member, strict=True))
    return {BINDING: {"fire": fire_id, "task": task_id, "member": place, **more}}


def binding_in(headers: Mapping[str, Any]) -> Mapping[str, Any]:
    found = headers.get(BINDING)
    return found if isinstance(found, dict) and found.get("fire") == headers.get(FIRE) else {}


def bound_task(headers: Mapping[str, Any]) -> str | None:
    """The task id that the headers are for. A fire's only task is bound when it is received."""
    task_id: str | None = binding_in(headers).get("task")
    return task_id


def attempt_of(headers: Mapping[str, Any] | None, task_id: str, retries: int = 0) -> Attempt | None:
    """A new attempt, or `None` unless the headers make this very task part of a fire."""
    if not headers or FIRE not in headers:
        return None
    bound = binding_in(headers)
    if bound.get("task", task_id) != task_id:
        return None
    try:
        copy, turn = int(headers[COPY]), int(retries or 0) + int(bound.get("extra_turns", 0))
        place = bound.get("member")
        member = Member._make(place[key] for key in _MEMBER_KEYS) if place else None
        if not _FIRE_ID.fullmatch(headers[FIRE]) or max(abs(copy), abs(turn)) >= MAX_COUNT:
            return None
    except (KeyError, TypeError, ValueError):
        return None
    return Attempt(headers[FIRE], copy, turn, _unique(), member)


def _unique() -> str:
    return secrets.token_hex(16)
