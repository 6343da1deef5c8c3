import os
import subprocess
import sys
import traceback
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import pydantic
import pytest
from celery import chord, group
from cryptography.fernet import Fernet
from hypothesis import given, settings
from hypothesis import strategies as st
from kombu import Exchange, Queue, binding, serialization
from kombu.common import Broadcast

from celery_taskq_beat.codec import Codec
from celery_taskq_beat.errors import ConfigurationError, InvalidInput, UnreadablePayload
from celery_taskq_beat.model import Call
from celery_taskq_beat.settings import Settings
from tests.support.marks import needs_celery

SECRET = "hunter2"
OLD, NEW = Fernet.generate_key().decode(), Fernet.generate_key().decode()
CALL = Call("job", [SECRET], {"n": 1}, {"queue": "q"})


class Order(pydantic.BaseModel):
    id: int
    day: date


def codec_of(app, *keys, **more):
    return Codec(app, Settings(encryption_keys=keys, **more))


def again(app, call):
    codec = codec_of(app)
    return codec.decode(call.actor, codec.encode(call))


def failure(kind, action, *args):
    """The error's text, once its whole traceback is known to hold no argument."""
    with pytest.raises(kind) as caught:
        action(*args)
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


def test_the_first_format_stays_readable(app):
    stored = (
        b'1 application/json\n[[[1]], {"a": 2}, {"eta": "2030-01-01T00:00:00+00:00", "expires": 3,'
        b' "queue": {"name": "q", "exchange": {"name": "e", "type": "topic"}}}, null,'
        b' [["tuple", 0, 0], ["datetime", 2, "eta"], ["timedelta", 2, "expires"],'
        b' ["exchange", 2, "queue", "exchange"], ["queue", 2, "queue"]]]'
    )
    options = {
        "eta": datetime(2030, 1, 1, tzinfo=UTC),
        "expires": timedelta(seconds=3),
        "queue": Queue("q", Exchange("e", "topic")),
    }
    expected = Call("job", [(1,)], {"a": 2}, options)
    assert codec_of(app).decode("job", stored) == expected
    sealed = b"F " + Fernet(OLD).encrypt(stored)
    assert codec_of(app, OLD).decode("job", sealed) == expected


def test_plain_data_comes_back_with_its_types_and_order(app):
    leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
    data = st.recursive(
        leaves,
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
        max_leaves=8,
    )

    @settings(derandomize=True, deadline=None, max_examples=100, database=None)
    @given(st.lists(data, max_size=3), st.dictionaries(st.text(), data, max_size=3))
    def check(args, kwargs):
        call = Call("job", args, kwargs, {})
        assert repr(again(app, call)) == repr(call)

    check()


def test_the_types_of_celerys_json_are_kept(app):
    args = [datetime(2030, 1, 2, tzinfo=UTC), Decimal("1.10"), UUID(int=7), b"\xff", "\ud800\x00"]
    assert again(app, Call("job", args, {}, {})).args == args


@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_every_option_is_kept(app, serializer):
    app.conf.update(task_serializer=serializer, accept_content=[serializer])
    exchange = Exchange("media", "topic", durable=False, arguments={"alternate-exchange": "x"})
    options = {
        "queue": Queue("video", exchange, "video.#", max_priority=5, queue_arguments={"a": 1}),
        "exchange": exchange,
        "declare": [Queue("bound", [binding(exchange, "a"), binding(exchange, "b")])],
        "eta": datetime(2030, 1, 1, 9),
        "expires": timedelta(days=1, microseconds=5),
        "priority": 0,
        "ignore_result": False,
        "link": [app.signature("next", (1,), {"a": (2,)}, queue="q")],
        "link_error": app.signature("alarm"),
        "headers": {"since": datetime(2030, 1, 1, tzinfo=UTC)},
        "MessageGroupId": "a",
    }
    back = again(app, Call("job", [], {}, options)).options
    assert back["queue"].as_dict(recurse=True) == options["queue"].as_dict(recurse=True)
    assert {each.routing_key for each in back.pop("declare")[0].bindings} == {"a", "b"}
    assert back == {name: value for name, value in options.items() if name != "declare"}


def test_a_broadcast_stays_one_and_is_stored_alike_each_time(app):
    first, second = (Call("job", [], {}, {"queue": Broadcast("all")}) for _ in range(2))
    queue = again(app, first).options["queue"]
    assert (type(queue), queue.exchange) == (Broadcast, Exchange("all", "fanout"))
    assert codec_of(app).serialize(first) == codec_of(app).serialize(second)


def test_a_canvas_comes_back_whole(app):
    def step(n):
        return app.signature("step", (n,), queue=Queue("q"), expires=timedelta(seconds=n))

    canvas = step(1) | chord([step(2), step(3) | step(4)], step(5))
    assert again(app, Call("step", [], {}, {}, dict(canvas))).canvas == canvas
    lazy = group(step(n) for n in (1, 2))
    tasks = again(app, Call("step", [], {}, {}, dict(lazy))).canvas["kwargs"]["tasks"]
    assert tasks == [step(1), step(2)]


def test_the_serializer_is_the_options_then_the_tasks_then_the_apps(app):
    app.conf.accept_content = ["json", "pickle"]

    @app.task(name="pickled", serializer="pickle", shared=False)
    def pickled(words): ...

    assert again(app, Call("pickled", [{1}], {}, {})).args == [{1}]
    assert again(app, Call("other", [{1}], {}, {"serializer": "pickle"})).args == [{1}]
    canvas = app.signature("other") | app.signature("pickled", ({1},))
    assert again(app, Call("other", [], {}, {}, dict(canvas))).canvas == canvas
    failure(InvalidInput, again, app, Call("pickled", [{1}], {}, {"serializer": "json"}))
    failure(InvalidInput, again, app, Call("other", [{1}], {}, {}))
    typo = Call("other", [], {}, {"serializer": "jsno"})
    assert "Did you mean 'json'" in failure(InvalidInput, again, app, typo)


def test_a_users_own_serializer_is_used(app):
    serialization.register("python", repr, eval, "application/x-test-python")
    try:
        app.conf.update(task_serializer="python", accept_content=["application/x-test-python"])
        assert again(app, Call("job", [1j], {}, {})).args == [1j]
    finally:
        serialization.unregister("python")


def test_pickle_is_neither_written_nor_read_unless_accepted(app):
    call = Call("job", [{1: SECRET}], {}, {"serializer": "pickle"})
    assert "accept_content" in failure(InvalidInput, codec_of(app).encode, call)
    app.conf.accept_content = ["pickle"]
    stored = codec_of(app).encode(call)
    app.conf.accept_content = ["json"]
    assert "accept_content" in failure(UnreadablePayload, codec_of(app).decode, "job", stored)


@needs_celery(5, 7, "Celery does not send Pydantic models")
def test_models_are_dumped_for_pydantic_tasks_only(app):
    @app.task(name="ship", pydantic=True, shared=False)
    def ship(order: Order): ...

    order, dumped = Order(id=1, day=date(2030, 1, 2)), {"id": 1, "day": "2030-01-02"}
    assert again(app, Call("ship", [], {"order": order}, {})).kwargs == {"order": dumped}
    canvas = again(app, Call("ship", [], {}, {}, dict(group(ship.s(order), ship.s(order))))).canvas
    assert canvas["kwargs"]["tasks"][1]["args"] == (dumped,)
    assert "type Order" in failure(InvalidInput, again, app, Call("other", [order], {}, {}))


@pytest.mark.parametrize(
    ("args", "kwargs", "options", "words"),
    [
        ([1, {SECRET}], {}, {}, "args[1] of 'job' holds a value of type set"),
        (
            [],
            {"a": [{SECRET: timedelta(1)}]},
            {},
            "kwargs['a'] of 'job' holds a value of type time",
        ),
        ([{(SECRET,): 1}], {}, {}, "text keys"),
        ([{"__type__": SECRET, "__value__": 1}], {}, {}, "args[0]"),
        ([SECRET], {}, {"headers": {"a": timedelta(1)}}, "The option 'headers'"),
        ([SECRET], {}, {"router": object()}, "The option 'router'"),
    ],
)
def test_what_cannot_be_stored_is_named_but_not_shown(app, args, kwargs, options, words):
    assert words in failure(InvalidInput, codec_of(app).encode, Call("job", args, kwargs, options))


def test_data_that_contains_itself_is_refused(app):
    loop = [SECRET]
    loop.append(loop)
    assert "themselves" in failure(InvalidInput, codec_of(app).encode, Call("job", loop, {}, {}))


def test_the_size_limit_counts_before_encryption(app):
    codec = codec_of(app, NEW, max_payload_size=1000)
    assert len(codec.encode(Call("job", ["x" * 950], {}, {}))) > 1000
    text = failure(InvalidInput, codec.encode, Call("job", [SECRET * 143], {}, {}))
    assert "1,000" in text
    assert "taskq_max_payload_size" in text


def test_equal_calls_are_stored_alike_in_every_process():
    program = """
from celery import Celery
from kombu import Exchange, Queue, binding
from celery_taskq_beat.codec import Codec
from celery_taskq_beat.model import Call
from celery_taskq_beat.settings import Settings
app = Celery(accept_content=["json", "pickle"])
words = set("abcdefgh")
options = {word: 1 for word in words}
options["queue"] = Queue("q", [binding(Exchange("e"), word) for word in words])
for args, more in ([], {}), ([words], {"serializer": "pickle"}):
    print(Codec(app, Settings()).serialize(Call("job", args, {}, options | more)))
"""
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(outputs) == 1


def test_each_decode_gives_fresh_objects(app):
    codec, call = codec_of(app), Call("job", [[]], {}, {})
    stored = codec.encode(call)
    first = codec.decode("job", stored)
    first.args[0].append(1)
    first.kwargs["a"] = first.options["a"] = 1
    assert codec.decode("job", stored) == call


def test_keys_rotate(app):
    plain, old = codec_of(app).encode(CALL), codec_of(app, OLD).encode(CALL)
    assert SECRET.encode() not in old
    both = codec_of(app, NEW, OLD)
    for stored in (plain, old):
        assert both.decode("job", stored) == CALL
        resealed = both.reseal(stored)
        assert SECRET.encode() not in resealed
        assert codec_of(app, NEW).decode("job", resealed) == CALL
        assert both.reseal(resealed) is None
    assert codec_of(app).reseal(plain) is None
    assert codec_of(app).key_id == ""
    assert both.key_id == codec_of(app, NEW).key_id != codec_of(app, OLD).key_id


@pytest.mark.parametrize("keys", [(), (NEW,)], ids=["none", "wrong"])
def test_a_missing_key_names_the_setting(app, keys):
    stored, codec = codec_of(app, OLD).encode(CALL), codec_of(app, *keys)
    assert "taskq_encryption_keys" in failure(UnreadablePayload, codec.decode, "job", stored)
    assert "taskq_encryption_keys" in failure(UnreadablePayload, codec.reseal, stored)


def test_a_bad_key_is_refused_unseen(app, monkeypatch):
    assert "Key 2" in failure(ConfigurationError, codec_of, app, NEW, SECRET)
    monkeypatch.setitem(sys.modules, "cryptography.fernet", None)
    assert "cryptography" in failure(ConfigurationError, codec_of, app, NEW)


def test_damaged_bytes_are_unreadable(app):
    codec = codec_of(app)
    stored = codec.encode(CALL)
    damaged = [stored[:length] for length in range(len(stored))]
    damaged += [b"2" + stored[1:], SECRET.encode(), b"1 application/json\n[1, 2, 3, 4, []]"]
    for each in damaged:
        failure(UnreadablePayload, codec.decode, "job", each)
