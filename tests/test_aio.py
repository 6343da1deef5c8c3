import asyncio
import functools
import os
import threading
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from importlib.metadata import version

import pytest
from sqlalchemy import event, make_url
from sqlalchemy.exc import PendingRollbackError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

import celery_taskq_beat as plain
from celery_taskq_beat import InvalidInput, NotFound, OneOff, ScheduleExists, aio
from celery_taskq_beat.api.handle import ScheduleHandle
from tests.support.databases import plain_engine
from tests.support.marks import on_sqlite

LATER = datetime(2100, 1, 1, 9, 30, 0, 123456, tzinfo=UTC)

on_each_driver = pytest.mark.parametrize(
    ("store_kind", "driver"),
    [
        ("sqlite", "aiosqlite"),
        ("postgresql", "psycopg_async"),
        ("postgresql", "asyncpg"),
        ("mysql", "asyncmy"),
    ],
)


def in_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


@pytest.fixture
def task(app, migrated_url):
    app.conf.taskq_url = migrated_url

    @app.task(name="note", shared=False)
    def note(*args, **kwargs):
        pass

    return note


@pytest.fixture
def opened(migrated_url, driver):
    """`async with opened(kind)` gives an AsyncSession or an AsyncConnection."""
    if driver == "psycopg_async":
        pytest.importorskip("psycopg", reason="This stack has psycopg2 instead.")
    url = make_url(migrated_url)
    url = url.set(drivername=f"{url.get_backend_name()}+{driver}")
    unprepared = {  # for PgBouncer
        "psycopg_async": {"prepare_threshold": None},
        "asyncpg": {
            "prepared_statement_name_func": lambda: f"s{os.urandom(8).hex()}",
            "prepared_statement_cache_size": 0,
        },
        "aiosqlite": {"timeout": 60},
    }

    @asynccontextmanager
    async def opened(kind="session"):
        engine = create_async_engine(url, connect_args=unprepared.get(driver, {}))
        try:
            async with AsyncSession(engine) if kind == "session" else engine.connect() as given:
                yield given
        finally:
            await engine.dispose()

    return opened


def pending():
    return [entry.run_key for entry in plain.list_scheduled()]


def many(task, count):
    return [
        OneOff(task, run_at=LATER + timedelta(seconds=n), run_key=f"k{n}") for n in range(count)
    ]


@on_each_driver
@pytest.mark.parametrize("kind", ["session", "connection"])
@in_a_loop
async def test_calls_commit_and_roll_back_with_the_caller(task, opened, kind):
    async def store(given):
        await aio.schedule_once(task, 1, run_at=LATER, run_key="one", connection=given)
        await aio.schedule_many(many(task, 2), connection=given)
        await aio.create_schedule(task, "@daily", name="añ🕘", tags=["x"], connection=given)
        await aio.set_limit(task, 3, connection=given)

    async with opened(kind) as given:
        await store(given)
        assert len([entry async for entry in aio.list_scheduled(connection=given)]) == 3
        assert pending() == []
        await given.rollback()
        assert (pending(), list(plain.list_schedules())) == ([], [])
        assert plain.get_limit(task).stored is None

        await store(given)
        await given.commit()
        assert [entry.run_at for entry in plain.list_scheduled(run_key="one")] == [LATER]
        assert plain.get_schedule(task, "añ🕘").tags == ("x",)
        assert (await aio.get_limit(task, connection=given)).stored == 3

        moved = await aio.schedule_once(task, run_in=60, run_key="one", connection=given)
        assert moved.replaced
        assert await aio.cancel_scheduled("one", connection=given) is True
        assert await aio.cancel_scheduled("one", connection=given) is False
        await given.rollback()
    assert sorted(pending()) == ["k0", "k1", "one"]


@on_each_driver
@in_a_loop
async def test_the_handle(task, opened):
    async with opened() as session:
        on = {"connection": session}
        handle = await aio.create_schedule(task, "0 9 * * *", static_payload={"n": 1}, **on)
        with pytest.raises(ScheduleExists):
            await aio.create_schedule(task, "0 9 * * *", **on)
        assert await handle.disable(note="unpaid", **on) is handle
        assert (handle.state, handle.disabled_note) == ("disabled", "unpaid")
        await handle.enable(**on)
        await handle.update("0 10 * * *", **on)
        first, second = await handle.next_slots(2, **on)
        assert await handle.skip_next(**on) == first
        assert (handle.next_slot, second.hour) == (second, 10)
        assert [skip.slot for skip in await handle.skipped(**on)] == [first]
        fire = await handle.run_now(**on)
        assert [each.id for each in await handle.history(**on)] == [fire.id]
        start = datetime(2020, 1, 1, tzinfo=UTC)
        assert (await handle.backfill(start, start + timedelta(days=3), **on)).slots == 3
        assert await handle.cancel_backfills(**on) == 1
        await session.commit()
    assert (await aio.get_fire(fire.id)).state == "unsent"
    assert [each.static_payload async for each in aio.list_schedules()] == [{"n": 1}]
    await handle.delete()
    with pytest.raises(NotFound):
        await handle.refresh()


def test_the_async_handle_has_every_method_of_the_plain_one():
    public = {name for name in dir(ScheduleHandle) if not name.startswith("_")}
    assert public <= set(dir(aio.AsyncScheduleHandle))


@on_each_driver
@pytest.mark.parametrize("own_connection", [True, False])
@in_a_loop
async def test_the_loop_runs_while_a_call_waits(task, opened, migrated_url, own_connection):
    """Only the loop releases the lock, so a call that blocked it would never end."""
    async with opened() as session:
        with plain_engine(migrated_url).connect() as rival:
            plain.schedule_once(task, run_at=LATER, run_key="k", connection=rival)
            given = None if own_connection else session
            call = asyncio.create_task(
                aio.schedule_once(task, run_at=LATER, run_key="k", connection=given)
            )
            await asyncio.wait([call], timeout=0.3)
            assert not call.done()
            rival.commit()
        assert (await call).replaced


@on_each_driver
@in_a_loop
async def test_a_call_that_is_cancelled_while_it_waits_stores_nothing(task, opened, migrated_url):
    if migrated_url.startswith("sqlite") and version("sqlalchemy").startswith("2.0."):
        pytest.skip("SQLAlchemy 2.0 may keep SQLite's lock after any cancelled statement.")
    async with opened() as session:
        with plain_engine(migrated_url).connect() as rival:
            plain.schedule_once(task, run_at=LATER, run_key="k", connection=rival)
            release = asyncio.get_running_loop().call_later(0.6, rival.rollback)
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.3):
                    await aio.schedule_once(task, run_at=LATER, run_key="k", connection=session)
            release.cancel()
        await session.rollback()
        await aio.schedule_once(task, run_at=LATER, run_key="next", connection=session)
        await session.commit()
    assert pending() == ["next"]


@on_each_driver
@in_a_loop
async def test_half_of_a_cancelled_call_cannot_be_committed(task, opened):
    async with opened("connection") as connection:
        call = asyncio.create_task(aio.schedule_many(many(task, 2500), connection=connection))

        @event.listens_for(connection.sync_connection, "after_execute")
        def cancel_between_statements(_connection, statement, *_):
            if getattr(statement, "is_insert", False):
                call.cancel()

        with pytest.raises(asyncio.CancelledError):
            await call
        with pytest.raises(PendingRollbackError):
            await connection.commit()
    assert pending() == []


@on_each_driver
@in_a_loop
async def test_many_calls_on_one_run_key_leave_one_entry(task, opened):
    async def in_a_transaction(n):
        async with opened() as session, session.begin():
            entry = await aio.schedule_once(task, n, run_at=LATER, run_key="k", connection=session)
            # A second call needs a thread while the others wait for this one's lock.
            await aio.schedule_once(task, n, run_at=LATER, run_key=f"own{n}", connection=session)
            return entry

    entries = await asyncio.gather(
        *map(in_a_transaction, range(12)),
        *(aio.schedule_once(task, n, run_at=LATER, run_key="k") for n in range(60)),
    )
    assert sum(not entry.replaced for entry in entries) == 1
    [stored] = plain.list_scheduled(run_key="k")
    assert stored.task_id in {entry.task_id for entry in entries}
    assert len(pending()) == 13


@on_each_driver
@in_a_loop
async def test_lists_are_read_a_page_at_a_time(task, opened):
    plain.schedule_many(many(task, 2100))
    async with opened("connection") as connection:
        entries = aio.list_scheduled(connection=connection)
        keys = [(await anext(entries)).run_key]
        await aio.cancel_scheduled("k2099", connection=connection)
        keys += [entry.run_key async for entry in entries]
    assert keys == [f"k{n}" for n in range(2099)]


@pytest.mark.parametrize(("store_kind", "driver"), [("sqlite", "aiosqlite")])
@in_a_loop
async def test_the_wrong_kind_of_connection_is_refused(task, opened):
    async with opened() as session:
        with pytest.raises(InvalidInput, match="Give an AsyncSession"):
            await aio.cancel_scheduled("k", connection=session.sync_session)
        with pytest.raises(InvalidInput, match="Give an AsyncSession"):
            await aio.cancel_scheduled("k", connection=session.bind)
        with pytest.raises(InvalidInput, match=r"celery_taskq_beat\.aio"):
            plain.cancel_scheduled("k", connection=session)


@on_sqlite
@in_a_loop
async def test_input_is_checked_off_the_loop(task):
    threads = []

    def one_offs():
        threads.append(threading.current_thread())
        yield OneOff(task)

    with pytest.raises(InvalidInput, match="run_at"):
        await aio.schedule_many(one_offs())
    assert threads != [threading.current_thread()]


@on_sqlite
def test_calls_work_after_a_fork(project, migrated_url):
    project.write(taskq_url=migrated_url).python(
        """
        import asyncio, os
        from celery_taskq_beat import aio

        def store(key):
            call = aio.schedule_once(note, run_in=60, run_key=key)
            asyncio.run(asyncio.wait_for(call, 20))

        store("parent")
        if os.fork():
            raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
        store("child")
        """
    )


@on_sqlite
def test_a_listing_can_be_awaited_or_streamed(app, task):
    plain.create_schedule(task, 60, name="a")
    plain.schedule_many(OneOff(task, run_at=LATER) for _ in range(1001))

    async def read():
        [handle] = await aio.list_schedules()
        assert isinstance(handle, aio.AsyncScheduleHandle)
        assert await asyncio.create_task(aio.list_fires()) == []
        assert await aio.list_scheduled() == [each async for each in aio.list_scheduled()]
        with pytest.raises(InvalidInput):
            await aio.list_schedules(state="asleep")

    asyncio.run(read())
    assert len(asyncio.run(aio.list_scheduled())) == 1001
