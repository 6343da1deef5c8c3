"""Canvases as fires send them, and `current_fire` where no worker is involved."""

import json
from datetime import timedelta

import pytest
from celery import chain, chord, group, signals, signature
from celery.exceptions import MaxRetriesExceededError

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.fires import canvas
from celery_taskq_beat.model import Call
from celery_taskq_beat.model.headers import COPY, FIRE, headers_of
from celery_taskq_beat.rules.attempts import attempt_of, binding
from celery_taskq_beat.settings import Settings
from celery_taskq_beat.worker.current_fire import current_fire
from celery_taskq_beat.worker.outcomes import describe
from tests.support.fires import SLOT, new_fire


def s(name, *args, **options):
    return signature(name, args, **options)


# Each with the names of its last tasks.
SHAPES = {
    "chain": (lambda: s("a") | s("b") | s("c"), "c"),
    "group": (lambda: group(s("a"), s("b"), s("c")), "abc"),
    "chord": (lambda: chord([s("a"), s("b")], s("c")), "c"),
    "group first": (lambda: type(s("a") | s("b"))(group(s("a"), s("b")), s("c")), "c"),
    "group last": (lambda: s("a") | group(s("b"), s("c")), "bc"),
    "group of one": (lambda: type(s("a") | s("b"))(s("a"), s("b"), group(s("c"))), "c"),
    "chord inside": (lambda: s("a") | group(s("b"), s("c")) | s("d") | s("e"), "e"),
    "chains inside": (lambda: group(s("a") | s("b"), s("c") | s("d")), "bd"),
    "chord in chord": (lambda: chord([chord([s("a"), s("b")], s("c")), s("d")], s("e")), "e"),
    "group as body": (lambda: chord([s("a"), s("b")], group(s("c"), s("d"))), "cd"),
}


@pytest.fixture
def send(app):
    """Sends a canvas as a fire, and returns Celery's result and the messages."""
    app.conf.result_backend = "cache+memory://"
    sent = []

    def note(headers, body, **_):
        sent.append({"headers": headers, "body": body})

    def send(given, fire, copy=1, args=(), kwargs=None, options=None):
        sent.clear()
        call = Call("x", args, kwargs or {}, options or {}, json.loads(json.dumps(given)))
        prepared = canvas.prepare(app, call, fire, headers_of(fire, copy))
        return prepared.apply_async(), json.loads(json.dumps(sent, default=str))

    signals.before_task_publish.connect(note)
    yield send
    signals.before_task_publish.disconnect(note)


def tasks_in(messages):
    """The id and headers of each task by name, be it sent or carried along in a message."""
    found = {}

    def look(value):
        if isinstance(value, dict) and "options" in value and not value["subtask_type"]:
            found[value["task"]] = (value["options"]["task_id"], value["options"]["headers"])
        if isinstance(value, dict | list):
            for part in value.values() if isinstance(value, dict) else value:
                look(part)

    look([message["body"] for message in messages])
    sent = (message["headers"] for message in messages)
    found |= {h["task"]: (h["id"], h) for h in sent if h["task"] != "celery.chord_unlock"}
    return found


@pytest.mark.parametrize("shape", SHAPES)
def test_every_task_is_a_member_and_the_result_has_the_fires_id(send, shape):
    make, last = SHAPES[shape]
    fire = new_fire()
    result, messages = send(make(), fire)
    members = {
        name: attempt_of(headers, task_id).member
        for name, (task_id, headers) in tasks_in(messages).items()
    }
    assert result.id == fire.task_id
    assert "".join(sorted(members)) == "abcde"[: len(members)] and max(members) == last[-1]
    assert {name for name, member in members.items() if member.is_last} == set(last)
    assert {member.ends for member in members.values()} == {len(last)}
    assert len({member.id for member in members.values()}) == len(members)


@pytest.mark.parametrize("shape", SHAPES)
def test_copies_differ_only_in_their_number(send, shape):
    fire = new_fire()

    def sent(copy):
        _, messages = send(SHAPES[shape][0](), fire, copy)
        for message in messages:
            if message["headers"]["task"] == "celery.chord_unlock":
                message["headers"] = None
        return json.dumps(messages).replace(f'"{COPY}": {copy}', "")

    assert sent(1) == sent(2)


def test_fires_of_a_frozen_canvas_share_no_id(send):
    given = chord([s("a", task_id="fixed"), s("b")], s("c"))
    given.freeze()

    def ids():
        _, messages = send(given, new_fire())
        groups = {message["headers"]["group"] for message in messages} - {None}
        return groups | {task_id for task_id, _ in tasks_in(messages).values()}

    first, second = ids(), ids()
    assert len(first) == 4 and not first & second


@pytest.mark.parametrize("shape", ["chain", "group", "chord", "chains inside"])
def test_arguments_and_options_apply_as_in_celery(app, send, shape):
    def gist(messages):
        return [
            (
                m["headers"]["task"],
                m["body"][:2],
                m["headers"].get("mine"),
                m["headers"]["timelimit"],
            )
            for m in messages
            if m["headers"]["task"] != "celery.chord_unlock"
        ]

    given = {"args": (1,), "kwargs": {"k": 2}, "options": {"time_limit": 9, "headers": {"mine": 3}}}
    _, ours = send(SHAPES[shape][0](), new_fire(), **given)
    plain = []

    def note(headers, body, **_):
        plain.append({"headers": headers, "body": body})

    signals.before_task_publish.connect(note)
    SHAPES[shape][0]().apply_async(given["args"], dict(given["kwargs"]), **given["options"])
    signals.before_task_publish.disconnect(note)
    assert gist(ours) == gist(json.loads(json.dumps(plain, default=str)))
    assert gist(ours)[0] == ("a", [[1], {"k": 2}], 3, [9, None])


def test_headers_on_a_part_of_the_canvas_do_not_displace_ours(send):
    _, messages = send(group(s("a"), s("b"), headers={"mine": 1}), new_fire())
    assert [(h["mine"], FIRE in h) for _, h in tasks_in(messages).values()] == [(1, True)] * 2


def test_an_immutable_task_takes_no_arguments(send):
    _, messages = send(group(s("a", 5, immutable=True), s("b", 5)), new_fire(), args=(1,))
    assert [message["body"][0] for message in messages] == [[5], [1, 5]]


def test_members_know_the_longest_countdown(send):
    eta = (SLOT + timedelta(hours=2)).isoformat()
    _, messages = send(s("a") | s("b", countdown=60) | s("c", eta=eta), new_fire())
    task_id, headers = tasks_in(messages)["a"]
    assert attempt_of(headers, task_id).member.pause == 7200


@pytest.mark.parametrize("empty", [group, chain])
def test_a_canvas_without_tasks_is_refused(send, empty):
    with pytest.raises(InvalidInput, match="no task"):
        send(empty([]), new_fire())


def test_current_fire_in_eager_runs(app):
    app.conf.task_always_eager = True
    seen = {}

    @app.task(shared=False)
    def look(where):
        seen[where] = current_fire()

    @app.task(bind=True, shared=False)
    def outer(self):
        look("called")
        look.delay("child")
        look.apply_async(("child with headers",), headers=self.request.headers)
        if not self.request.retries:
            raise self.retry()
        seen["retry"] = current_fire()

    fire = new_fire(outer.name, run_key="close:7")
    outer.apply_async(task_id=fire.task_id, headers=headers_of(fire, 2))
    own = seen["retry"]
    assert (own.task_id, own.slot, own.run_key, own.copy) == (fire.task_id, SLOT, "close:7", 2)
    assert seen == {"called": own, "child": None, "child with headers": None, "retry": own}
    assert current_fire() is None


def test_a_call_may_carry_the_headers_of_the_fire_that_made_it():
    earlier, call = new_fire(), new_fire(source="call")
    headers = headers_of(earlier, 1) | binding(earlier.id, earlier.task_id) | headers_of(call, 1)
    assert attempt_of(headers, call.task_id).fire_id == call.id


@pytest.mark.parametrize("wrong", [{FIRE: None}, {FIRE: "é"}, {COPY: "x"}, {COPY: 2**40}])
def test_malformed_headers_make_no_fire(wrong):
    assert attempt_of(headers_of(new_fire(), 1) | wrong, "id") is None


def test_errors_keep_arguments_out_where_they_are_known_to_be_secret():
    assert describe(ValueError("card 4242"), Settings()) == "ValueError: card 4242"
    assert describe(ValueError("card 4242"), Settings(encryption_keys=("k",))) == "ValueError"
    assert describe(MaxRetriesExceededError("args:(4242,)"), Settings()).endswith("Error")
