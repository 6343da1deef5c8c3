import asyncio
from datetime import datetime

import pytest
from pydantic import BaseModel

from celery_taskq_beat import FactoryFailed, create_schedule, get_schedule, resend, signals
from tests.support.manual import at, events, names, slots
from tests.support.marks import on_sqlite


class Invoice(BaseModel):
    day: datetime


def plain():
    return {"plain": True}


async def awaited(slot):
    await asyncio.sleep(0)
    return {"hour": slot.hour}


def model(slot):
    return Invoice(day=slot)


def broken(_slot):
    raise ConnectionError("billing is down")


def taking(beat, seconds):
    return lambda _slot: beat.clock.advance(seconds) or {}


def first_tick_at_one(beat):
    beat.tick()
    beat.clock.advance(at("01:00") - beat.now)
    return beat.tick()


def test_sync_async_and_pydantic_factories(beat, tasks):
    create_schedule(tasks.note.s(1, kept=2), "@hourly", name="a", payload_factory=plain)
    create_schedule("note", "@hourly", name="b", payload_factory=f"{__name__}.awaited")
    create_schedule("note", "@hourly", name="c", payload_factory=f"{__name__}:model")
    assert {task.name: (list(task.args), task.kwargs) for task in beat.advance(hours=1)} == {
        "a": ([1], {"kept": 2, "plain": True}),
        "b": ([], {"hour": 1}),
        "c": ([], {"day": "2027-03-01T01:00:00Z"}),
    }


def test_each_slot_of_a_backlog_gets_its_own_payload(beat):
    create_schedule("note", "@hourly", payload_factory=awaited, catch_up_window="1d")
    beat.clock.advance(hours=3)
    assert [task.kwargs["hour"] for task in beat.advance()] == [1, 2, 3]


@on_sqlite
@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (broken, "raised ConnectionError: billing is down"),
        (lambda _: None, "is a NoneType"),
        (lambda _: [1], "is a list"),
        (lambda _: {1: 2}, "key"),
        (lambda _: {"secret": object()}, "object"),
        (lambda _: {"big": "x" * 2**21}, "taskq_max_payload_size"),
        (lambda _: exit(3), "SystemExit"),
    ],
)
def test_a_failure_names_the_factory_and_the_cause(beat, factories, factory, cause):
    path = factories.add(factory, "failing")
    handle = create_schedule("note", "@hourly", payload_factory=path)
    assert beat.advance(hours=1) == []
    assert handle.refresh().consecutive_failures == 1
    assert path in handle.last_fire_error and cause in handle.last_fire_error


def test_a_short_outage_costs_a_daily_job_nothing(beat, factories):
    tries = []

    def flaky(slot):
        tries.append(beat.now)
        return {} if beat.now > at("09:02") else broken(slot)

    handle = create_schedule(
        "note", "0 9 * * *", catch_up="none", payload_factory=factories.add(flaky)
    )
    beat.advance_to(at("09:02"))
    assert handle.refresh().consecutive_failures == 1
    assert slots(beat.advance_to(at("10:00"))) == ["09:00"]
    assert tries == [at("09:00"), at("09:00:30"), at("09:01:30"), at("09:03:30")]
    assert (handle.refresh().consecutive_failures, handle.last_fire_error) == (0, None)


def test_a_slot_is_given_up_at_the_end_of_the_window_and_can_be_resent(beat, factories):
    handle = create_schedule("note", "0 9 * * *", payload_factory=factories.add(broken, "f"))
    beat.advance_to(at("12:00"))
    assert factories.calls["f"] == 8  # the last at 10:00, less than a doubled delay after 09:31:30
    (fire,) = handle.history()
    assert (fire.state, fire.slot, handle.refresh().consecutive_failures) == (
        "failed",
        at("09:00"),
        1,
    )
    with pytest.raises(FactoryFailed, match="billing is down"):
        resend(fire.id)
    factories.add(lambda slot: {"for": slot}, "f")
    resend(fire.id)
    assert [task.kwargs for task in beat.tick()] == [{"for": at("09:00")}]


def test_three_strikes_disable_until_enabled(beat, factories, caplog):
    heard = []

    def receiver(sender, **fields):
        heard.append((sender, fields["slot"]))

    signals.cron_schedule_auto_disabled.connect(receiver)
    handle = create_schedule("note", "* * * * *", payload_factory=factories.add(broken))
    beat.advance(minutes=10)
    signals.cron_schedule_auto_disabled.disconnect(receiver)
    assert (handle.refresh().disabled_by, handle.consecutive_failures) == ("auto", 3)
    assert slots(handle.history()) == ["00:03", "00:02", "00:01"]
    assert heard == [("note", at("00:03"))]
    assert [event.schedule_id for event in events(caplog, "cron schedule auto-disabled")] == [
        handle.id
    ]
    handle.enable()
    assert (handle.disabled_by, handle.consecutive_failures, handle.last_fire_error) == (
        None,
        0,
        None,
    )


def test_an_edit_that_mends_the_factory_fires_the_owed_slot_at_once(beat, factories):
    handle = create_schedule("note", "0 9 * * *", payload_factory=factories.add(broken))
    beat.advance_to(at("09:20"))
    handle.update(payload_factory=plain)
    assert slots(beat.tick()) == ["09:00"]


def test_a_restart_reverts_only_an_automatic_disable_of_a_declared_schedule(
    app, beat, factories, caplog
):
    path = factories.add(broken)
    entry = {"task": "note", "schedule": 60, "payload_factory": path}
    app.conf.beat_schedule = {
        "auto": entry,
        "by hand": entry,
        "seed": entry | {"owner": "operator"},
    }
    create_schedule("note", 60, name="made", payload_factory=path)
    beat.advance(minutes=5)
    get_schedule("note", "by hand").disable()
    beat.restart()
    beat.tick()
    after = [get_schedule("note", name).disabled_by for name in ("auto", "by hand", "seed", "made")]
    assert after == [None, "operator", "auto", "auto"]
    reverted = events(caplog, "cron-schedule-auto-disable-reverted")
    assert [event.schedule_name for event in reverted] == ["auto"]


@on_sqlite
@pytest.mark.parametrize(
    ("timeout", "first", "second", "fired", "struck"),
    [
        (5, 3.375, 0, ["a", "b"], []),  # exactly the minimum grant is left
        (5, 3.376, 0, ["a"], []),  # just below it
        (5, 4.5, 0, ["a"], []),  # exactly the full grant
        (5, 4.501, 0, [], ["a"]),
        (5, 1, 3.5, ["a", "b"], []),  # exactly a partial grant
        (5, 1, 3.501, ["a"], []),  # cut short: deferred, not struck
        (2, 1, 2.001, ["a"], ["b"]),  # the whole timeout is a full grant
        (0.5, 0.5, 0.501, ["a"], ["b"]),
    ],
)
def test_the_budgets_boundaries(
    app, beat, factories, caplog, timeout, first, second, fired, struck
):
    app.conf.update(taskq_factory_concurrency=1, taskq_payload_factory_timeout=timeout)
    handles = [
        create_schedule(
            "note", "@hourly", name=n, payload_factory=factories.add(taking(beat, s), n)
        )
        for n, s in (("a", first), ("b", second))
    ]
    assert names(first_tick_at_one(beat)) == fired
    assert [handle.name for handle in handles if handle.refresh().consecutive_failures] == struck
    deferred = [event.schedule_name for event in events(caplog, "cron-fire-budget-deferred")]
    assert deferred == [name for name in "ab" if name not in fired + struck]
    assert all(handle.last_fire_error is None for handle in handles if handle.name in deferred)
    assert [(task.name, task.slot) for task in beat.tick()] == [(n, at("01:00")) for n in deferred]
    assert factories.calls == {"a": 1, "b": 1}


@on_sqlite
def test_a_timeout_below_a_quarter_of_the_budget_is_the_minimum_grant(app, beat, factories):
    app.conf.update(taskq_factory_concurrency=1, taskq_payload_factory_timeout=0.5)
    path = factories.add(taking(beat, 0.5), "half")
    for number in range(10):
        create_schedule("note", "@hourly", name=str(number), payload_factory=path)
    assert len(first_tick_at_one(beat)) == 9


def test_a_slow_factory_with_a_backlog_starves_no_one(app, beat, factories):
    app.conf.taskq_factory_concurrency = 1
    slow = create_schedule(
        "note", 1, name="slow", payload_factory=factories.add(taking(beat, 4), "s")
    )
    create_schedule("note", 10, name="quick", payload_factory=plain)
    fired = [task for task in beat.advance(seconds=69) if task.name == "quick"]
    assert [task.slot.second for task in fired] == [10, 20, 30, 40, 50, 0]
    assert max((task.sent_at - task.slot).total_seconds() for task in fired) < 10
    assert slow.refresh().consecutive_failures == 0


@on_sqlite
def test_fifty_hung_factories_beside_healthy_ones(beat, factories, caplog):
    beat.patience = 0.2
    path = factories.add(factories.hang, "hung")
    hung = [create_schedule("note", 60, name=f"{n:02}", payload_factory=path) for n in range(50)]
    healthy = [create_schedule("other", 60, name=str(n), payload_factory=plain) for n in range(5)]
    create_schedule("boom", 60)
    fired = beat.advance(minutes=4, seconds=59)
    assert {handle.refresh().disabled_by for handle in hung} == {"auto"}
    assert factories.calls["hung"] == 50
    assert [handle.refresh().run_count for handle in healthy] == [4] * 5
    assert {event.actor for event in events(caplog, "cron fire failed")} == {"note"}
    assert [task.sent_at == task.slot for task in fired if task.actor == "boom"] == [True] * 4


@on_sqlite
def test_an_async_factory_that_blocks_its_loop_strikes_no_other(beat, factories):
    beat.patience = 0.5
    has_begun = []

    async def blocking(slot):
        has_begun.append(slot)
        return factories.hang(slot)

    async def gentle(_slot):
        while not has_begun:
            await asyncio.sleep(0.01)
        return {}

    bad = create_schedule("note", "@hourly", name="a", payload_factory=factories.add(blocking))
    good = create_schedule("note", "@hourly", name="b", payload_factory=factories.add(gentle))
    assert names(beat.advance(hours=1, seconds=10)) == ["b"]
    assert (bad.refresh().consecutive_failures, good.refresh().consecutive_failures) == (1, 0)


@on_sqlite
def test_async_factories_share_one_loop(beat, factories):
    async def loop_id(_slot):
        return {"loop": id(asyncio.get_running_loop())}

    for name in "abc":
        create_schedule("note", 60, name=name, payload_factory=factories.add(loop_id))
    assert len({task.kwargs["loop"] for task in beat.advance(minutes=2)}) == 1


@on_sqlite
def test_run_now_gives_up_on_a_hung_factory(app, beat, factories):
    app.conf.taskq_payload_factory_timeout = 0.05
    beat.tick()
    handle = create_schedule(
        "note", "@daily", payload_factory=factories.add(factories.hang, "hung")
    )
    with pytest.raises(FactoryFailed, match=r"did not return within 0\.05 s"):
        handle.run_now()
    assert (handle.history(), handle.refresh().consecutive_failures) == ([], 0)


def test_one_hiccup_does_not_fail_a_whole_backlog(beat, factories):
    path = factories.add(lambda slot: {} if beat.now > at("00:16") else broken(slot), "f")
    handle = create_schedule("note", "*/5 * * * *", payload_factory=path)
    beat.clock.advance(minutes=16)
    assert slots(beat.advance(minutes=1)) == ["00:05", "00:10", "00:15"]
    assert handle.refresh().enabled


def test_a_backlog_earns_strikes_no_faster_than_slots_come(beat, factories):
    handle = create_schedule("note", 10, payload_factory=factories.add(broken))
    beat.clock.advance(minutes=5)
    beat.advance(seconds=19)
    assert handle.refresh().consecutive_failures == 2


@on_sqlite
@pytest.mark.parametrize(
    ("catch_up", "down", "expected"), [("latest", 72, "00:00"), ("none", 1, "01:00")]
)
def test_a_deferral_keeps_only_the_slot_that_was_to_fire(
    app, beat, factories, catch_up, down, expected
):
    app.conf.taskq_factory_concurrency = 1
    slow = factories.add(taking(beat, 4), "slow")
    create_schedule("other", "@hourly", catch_up="latest", payload_factory=slow)
    create_schedule("note", "@hourly", catch_up=catch_up, payload_factory=plain)
    beat.tick()
    beat.clock.advance(hours=down, seconds=58)
    assert slots(task for task in beat.advance(minutes=5) if task.actor == "note") == [expected]
