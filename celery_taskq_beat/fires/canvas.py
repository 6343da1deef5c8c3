"""Makes a chain, group or chord part of a fire: with fixed ids, and headers on every task."""

import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any
from uuid import NAMESPACE_OID, uuid4, uuid5

from celery import Celery, chord, group
from celery.canvas import Signature

from celery_taskq_beat.compat import Chain
from celery_taskq_beat.errors import InvalidInput, quoted
from celery_taskq_beat.model import Call, NewFire, values
from celery_taskq_beat.model.headers import COPY, FIRE, NAME, RUN_KEY, SCHEDULE_ID, SLOT, SOURCE
from celery_taskq_beat.rules.attempts import BINDING, Attempt, Member, binding, bound_task

_FIRE_HEADERS = (FIRE, COPY, SLOT, SOURCE, NAME, RUN_KEY, SCHEDULE_ID, BINDING)
# Options that `freeze()` leaves in a signature. Kept, they would give every fire the same ids.
_FROZEN = {"task_id", "group_id", "group_index", "chord", "root_id", "parent_id", "reply_to"}
_COMPOSITE = (Chain, group, chord)


class _FixedChord(chord):
    """Keeps the id of its header, which Celery would draw anew at each freeze."""

    def clone(self, *args: Any, **kwargs: Any) -> Signature:
        clone = super().clone(*args, **kwargs)
        clone.__class__ = _FixedChord
        return clone

    def freeze(self, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self.kwargs["header"], group):
            self.kwargs["header"] = group(self.kwargs["header"], app=self.app, task_id=self.id)
        return super().freeze(*args, **kwargs)


def prepare(app: Celery, call: Call, fire: NewFire, headers: Mapping[str, Any]) -> Signature:
    """The canvas to send, with its arguments filled in and the same ids for every copy."""
    assert call.canvas is not None
    canvas = _rebuilt(app, call.canvas, call.args, call.kwargs)
    options = _unfrozen(call.options)
    options["headers"] = {**(canvas.options.get("headers") or {}), **(options.get("headers") or {})}
    canvas.options.update(options)
    nodes = list(_walk(canvas))
    for number, (node, _) in enumerate(nodes):
        node.id = _derived_id(fire.id, number)
    _result_of(canvas).id = fire.task_id
    tasks = [(node, is_last) for node, is_last in nodes if not isinstance(node, _COMPOSITE)]
    ends = sum(is_last for _, is_last in tasks)
    if not ends:
        raise InvalidInput(f"The canvas of {quoted(fire.actor)} ends in no task. Give it one.")
    pause = _longest_pause(nodes, fire.due_at)
    for number, (task, is_last) in enumerate(tasks):
        member_id = _derived_id(fire.id, len(nodes) + number)
        member = Member(member_id, is_last, ends, pause, fire.task_id, fire.actor)
        _bind_to_fire(task, headers, fire.id, member)
    return canvas


def enlist_replacement(
    replacement: Signature, attempt: Attempt, headers: Mapping[str, Any], task_id: str, actor: str
) -> int:
    """Makes what replaces a running task part of its fire. Returns its longest countdown."""
    replaced = attempt.member or Member(attempt.fire_id, is_last=True)
    nodes = list(_walk(replacement))
    tasks = [
        (node, is_last and replaced.is_last)
        for node, is_last in nodes
        if not isinstance(node, _COMPOSITE) and not _is_other_member(node, task_id)
    ]
    if not replaced.actor:
        replaced = replaced._replace(fire_task_id=task_id, actor=actor)
    ends = replaced.ends + max(0, sum(is_last for _, is_last in tasks) - 1)
    pause = max(replaced.pause, _longest_pause(nodes, datetime.now(UTC)))
    for number, (task, is_last) in enumerate(tasks):
        task.id = task.options.get("task_id") or str(uuid4())
        # A redelivered task that replaces itself again makes new members.
        member = replaced._replace(
            id=_derived_id(attempt.token, number), is_last=is_last, ends=ends, pause=pause
        )
        _bind_to_fire(task, fire_headers(headers), attempt.fire_id, member)
    return pause


def fire_headers(headers: Mapping[str, Any]) -> dict[str, Any]:
    return {name: headers[name] for name in _FIRE_HEADERS if name in headers}


def _bind_to_fire(
    task: Signature, headers: Mapping[str, Any], fire_id: str, member: Member
) -> None:
    own = task.options.get("headers") or {}
    task.options["headers"] = {**own, **headers, **binding(fire_id, task.id, member)}


def _is_other_member(task: Signature, replaced_task_id: str) -> bool:
    """Celery appends the rest of the replaced task's chain to its replacement."""
    return bound_task(task.options.get("headers") or {}) not in (None, replaced_task_id)


def _derived_id(seed: str, number: int) -> str:
    return str(uuid5(NAMESPACE_OID, f"{seed}/{number}"))


def _unfrozen(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _FROZEN}


def _rebuilt(
    app: Celery, given: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Signature:
    """A copy in which the first tasks hold the call's arguments, and every chord is explicit."""
    kind, parts = given.get("subtask_type"), given.get("kwargs") or {}
    options = _unfrozen(given.get("options") or {})
    if given.get("immutable"):
        args, kwargs = (), {}
    args = (*args, *(given.get("args") or ()))
    if kind == "group":
        tasks = [_rebuilt(app, task, args, kwargs) for task in parts["tasks"]]
        return group(tasks, app=app, **options)
    if kind == "chord":
        kwargs = {**(parts.get("kwargs") or {}), **kwargs}
        header = parts["header"]
        header = header["kwargs"]["tasks"] if isinstance(header, Mapping) else header
        tasks = [_rebuilt(app, task, args, kwargs) for task in header]
        return _FixedChord(tasks, _rebuilt(app, parts["body"], (), {}), app=app, **options)
    if kind == "chain":
        return Chain(_chained(app, list(_steps(parts["tasks"])), args, kwargs), app=app, **options)
    task = {**given, "args": args, "kwargs": {**parts, **kwargs}, "options": options}
    return Signature.from_dict(task, app)


def _steps(tasks: Sequence[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """As Celery reads a chain: inner chains, and groups of fewer than two tasks, are unpacked."""
    for task in tasks:
        kind = task.get("subtask_type")
        if kind == "chain" or (kind == "group" and len(list(task["kwargs"]["tasks"])) < 2):
            yield from _steps(task["kwargs"]["tasks"])
        else:
            yield task


def _chained(
    app: Celery, steps: list[Mapping[str, Any]], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Signature]:
    tasks: list[Signature] = []
    for position, step in reversed(list(enumerate(steps))):
        task = _rebuilt(app, step, (), {}) if position else _rebuilt(app, step, args, kwargs)
        if isinstance(task, group) and tasks:
            task = _FixedChord(list(task.tasks), tasks.pop(), app=app)
        tasks.append(task)
    return tasks[::-1]


def _walk(
    node: Signature, is_last: bool = True, inherited: Mapping[str, Any] | None = None
) -> Iterator[tuple[Signature, bool]]:
    """Every part, and whether nothing follows it.

    It moves headers from the composite parts down to their tasks, whose own they would displace.
    """
    headers = {**(node.options.pop("headers", None) or {}), **(inherited or {})}
    yield node, is_last
    if not isinstance(node, _COMPOSITE):
        node.options["headers"] = headers
        return
    if isinstance(node.tasks, group):
        tasks = [node.tasks]
    else:
        tasks = node.tasks = [node.app.signature(t) if type(t) is dict else t for t in node.tasks]
    for position, task in enumerate(tasks, start=1):
        if isinstance(node, Chain):
            yield from _walk(task, is_last and position == len(tasks), headers)
            headers = {}
        else:
            yield from _walk(task, is_last and isinstance(node, group), headers)
    if isinstance(node, chord):
        yield from _walk(node.body, is_last, headers)


def _result_of(node: Signature) -> Signature:
    """The part whose result Celery returns for the whole."""
    if isinstance(node, chord):
        return _result_of(node.body)
    return _result_of(node.tasks[-1]) if isinstance(node, Chain) and node.tasks else node


def _longest_pause(nodes: Sequence[tuple[Signature, bool]], now: datetime) -> int:
    pauses = [0.0]
    for node, _ in nodes:
        pauses.append(node.options.get("countdown") or 0)
        if eta := node.options.get("eta"):
            pauses.append((values.instant("eta", eta) - now).total_seconds())
    return math.ceil(max(pauses))
