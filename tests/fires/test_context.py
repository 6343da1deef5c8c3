"""`taskq_context`, and `periodic_task_name`."""

import asyncio
import threading
from contextlib import closing

import pytest
from celery import chain, chord

from celery_taskq_beat import (
    Actor,
    ConfigurationError,
    CronScheduleSpec,
    OneOff,
    aio,
    create_schedule,
    list_scheduled,
    schedule_once,
)
from celery_taskq_beat.publisher import Publisher
from celery_taskq_beat.testing import ManualBeat
from tests.support import manual
from tests.support.marks import on_redis
from tests.support.publishing import add_job, outgoing, publish

caller = threading.local()


def context():
    return {"shop": caller.shop} if caller.shop else None


@pytest.fixture
def ran(app):
    """The first argument and the shop of each run."""
    ran = []

    @app.task(name="job", base=Actor, bind=True, shared=False, lazy=False)
    def job(self, label="", *_):
        ran.append((label, self.request.headers.get("shop")))
        assert "taskq_context" not in self.request.headers

    return ran


@pytest.fixture
def beat(app, ran):
    caller.shop = "acme"
    app.conf.update(taskq_context=f"{__name__}:context", result_backend="cache+memory://")
    with ManualBeat(app, start=manual.START, inline=True) as beat:
        yield beat


def test_work_runs_in_the_context_that_stored_it(app, beat, ran):
    job = app.tasks["job"]
    schedule_once(job, "once", run_in=1)
    schedule_once(job.s("own").set(headers={"shop": "own"}), run_in=1)
    create_schedule(job, 60, args=["schedule"])
    job.delay("call")
    caller.shop = None
    schedule_once(job, "none", run_in=1)
    caller.shop = "beat's"

    beat.advance(60)

    everything = {"once": "acme", "own": "own", "schedule": "acme", "call": "acme", "none": None}
    assert dict(ran) == everything


def test_every_task_of_a_canvas_has_it(app, beat, ran):
    job = app.tasks["job"]
    own = job.si("own").set(headers={"shop": "own"})
    canvas = chain(job.si("first"), chord([job.si("part"), own], job.si("last")))
    before = repr(dict(canvas))
    schedule_once(canvas, run_in=1)

    beat.advance(1)

    assert dict(ran) == {"first": "acme", "part": "acme", "own": "own", "last": "acme"}
    assert repr(dict(canvas)) == before


@pytest.mark.parametrize("editor", ["globex", None])
def test_an_edit_leaves_a_schedule_where_it_is(app, beat, ran, editor):
    handle = create_schedule("job", 60, options={"priority": 1})
    caller.shop = editor
    for changes in ({"options": {"headers": {"more": 1}}}, {"options": None}, {"args": ["new"]}):
        handle.update(**changes)
        beat.advance(60)
    handle.update(options={"headers": {"shop": "moved"}})
    beat.advance(60)
    create_schedule("job", 60, replace=True)
    beat.advance(60)

    assert [shop for _, shop in ran] == ["acme", "acme", "acme", "moved", editor]


def test_async_calls_read_it_in_the_callers_thread(app, beat, ran):
    async def store(shop):
        caller.shop = shop
        await aio.schedule_once("job", shop, run_in=1)
        caller.shop = shop
        await aio.schedule_many(OneOff("job", [shop], run_in=1) for _ in range(2))
        caller.shop = shop
        await aio.create_schedules(specs=[CronScheduleSpec("job", 60, name=shop, args=[shop])])

    async def both():
        await asyncio.gather(store("acme"), store("globex"))

    asyncio.run(both())
    beat.advance(60)

    assert sorted(ran) == [("acme", "acme")] * 4 + [("globex", "globex")] * 4


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (lambda: 1 / 0, "taskq_context failed.*ZeroDivisionError"),
        (lambda: ["acme"], "returned a list"),
        (lambda: {"taskq_fire": 1}, "do not start with 'taskq_'"),
        ("no.such.function", "taskq_context failed.*No module named"),
        (7, "taskq_context is a int"),
    ],
)
def test_a_faulty_function_stores_nothing(app, ran, setting, message):
    app.conf.taskq_context = setting
    with pytest.raises(ConfigurationError, match=message), ManualBeat(app):
        try:
            schedule_once("job", run_in=1)
        finally:
            assert not any(list_scheduled())


@on_redis
def test_a_schedules_messages_name_it(app, broker):
    app.conf.update(broker.settings)
    add_job(app)
    named, own = outgoing(), outgoing(headers={"periodic_task_name": "own"})
    nameless = named._replace(fire=named.fire._replace(name=""))
    one_off = named._replace(fire=named.fire._replace(name=None, schedule_id=None))

    with closing(Publisher(app)) as publisher:
        publish(publisher, named, own, nameless, one_off)

    names = [message.headers.get("periodic_task_name") for message in broker.drain()]
    assert names == ["nightly", "own", "job", None]
