"""Patches on Celery's scheduler, and subclasses of ours."""

import re
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta

import pytest
from celery import beat, chain, schedules

from celery_taskq_beat import Scheduler, create_schedule, cron, get_schedule, list_fires
from celery_taskq_beat.store.tables import fires
from tests.support import manual
from tests.support.marks import on_redis, on_sqlite
from tests.support.publishing import add_job
from tests.support.waiting import wait_until

pytestmark = on_sqlite


@pytest.fixture
def start(app, broker, migrated_url, monkeypatch):
    """Starts a scheduler whose entry `due` fires at once."""
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    app.conf.update(broker.settings, taskq_url=migrated_url, result_expires=None)
    add_job(app)
    ago = datetime.now(UTC) - timedelta(minutes=11)
    entry = {"task": "job", "schedule": 600, "args": [1], "last_run_at": ago}
    app.conf.beat_schedule = {"due": entry}
    with ExitStack() as stack:
        yield lambda kind=Scheduler: stack.enter_context(closing(kind(app)))


@pytest.fixture
def patch(monkeypatch):
    """`hook(entry, send)` takes the place of `apply_entry`, as a tracer's patch does."""

    def install(hook):
        stock = beat.Scheduler.apply_entry

        def apply_entry(self, entry, producer=None):
            hook(entry, lambda: stock(self, entry, producer=producer))

        monkeypatch.setattr(beat.Scheduler, "apply_entry", apply_entry)

    return install


def settle(scheduler, count=1):
    def settled():
        scheduler.tick()
        found = [fire for fire in list_fires() if fire.state != "unsent"]
        return found if len(found) >= count else None

    return wait_until(settled, f"{count} fires")


@pytest.mark.parametrize("case", ["plain", "new arguments", "canvas"])
def test_a_hook_runs_once_however_many_copies_go_out(app, start, patch, broker, case):
    seen = []

    def hook(entry, send):
        seen.append(entry.name)
        entry.options["headers"] = {"check_in": len(seen)}
        if case == "new arguments":
            entry.args.append(2)
        send()

    if case == "canvas":
        canvas = chain(app.signature("job"), app.signature("job"))
        app.conf.beat_schedule["due"] |= {"task": canvas}
    patch(hook)
    scheduler = start()
    [fire] = settle(scheduler)
    long_ago = datetime.now(UTC) - timedelta(minutes=1)
    manual.run_sql(app, fires.update().values(state="unsent", sender=None, seen_at=long_ago))
    settle(scheduler)

    messages = broker.drain()
    assert [each.payload[0] for each in messages] == [[1, 2] if "new" in case else [1]] * 2
    sent = [each.headers for each in messages]
    assert [(each["check_in"], each["taskq_copy"]) for each in sent] == [(1, 1), (1, 2)]
    assert {each["taskq_fire"] for each in sent} == {fire.id}
    assert seen == ["due"]


@on_redis
def test_hooks_see_declared_schedules_as_celery_would_describe_them(app, start, patch):
    seen = {}
    patch(lambda entry, send: (seen.update({entry.name: entry.schedule}), send()))
    cron("0 9 * * MON", "job", name="weekly", timezone="Asia/Tokyo", app=app)
    cron("0 9 L * *", "job", name="last", app=app)
    cron("@daily", "job", name="workdays", exclude=["* * * * SAT"], app=app)
    cron("5m", "job", app=app)
    scheduler = start()
    create_schedule("job", "0 9 * * *", name="at run time")
    settle(scheduler)
    for name in ("weekly", "last", "workdays", "", "at run time"):
        get_schedule("job", name).run_now()
    assert list(seen) == ["due"]

    long_ago = datetime.now(UTC) - timedelta(minutes=1)
    manual.run_sql(app, fires.update().values(state="unsent", sender=None, seen_at=long_ago))
    manual.run_sql(app, fires.update().values(source="schedule"))
    settle(scheduler, 6)

    assert seen.keys() == {"due", "job-weekly", "job-last", "job-workdays", "job"}
    assert seen["job-weekly"] == schedules.crontab(0, 9, "mon")
    assert str(seen["job-weekly"].tz) == "Asia/Tokyo"
    assert seen["job"] == schedules.schedule(300)
    for name in ("job-last", "job-workdays"):
        assert not isinstance(seen[name], schedules.crontab | schedules.schedule)


@on_redis
def test_a_hook_that_passes_nothing_on_suppresses_the_fire(start, patch, broker):
    patch(lambda entry, send: None)
    [fire] = settle(start())
    assert (fire.state, fire.error) == ("suppressed", "A hook on the scheduler sent nothing.")
    assert broker.drain() == []


@pytest.mark.parametrize("sends_first", [False, True])
@on_redis
def test_a_broken_hook_costs_no_fire(start, patch, broker, caplog, sends_first):
    patch(lambda entry, send: (sends_first and send(), 1 / 0))
    [fire] = settle(start())
    assert (fire.state, len(broker.drain())) == ("sent", 1)
    assert "A hook on the scheduler failed for 'due': ZeroDivisionError" in caplog.text


@on_redis
def test_a_broken_apply_async_of_a_subclass_costs_no_fire(start, broker, caplog):
    class Own(Scheduler):
        def apply_async(self, entry, **options):
            raise KeyError("secret")

    [fire] = settle(start(Own))
    assert (fire.state, len(broker.drain())) == ("sent", 1)
    assert "A hook on the scheduler failed for 'due': KeyError" in caplog.text
    assert "secret" not in caplog.text


@on_redis
def test_a_message_that_celery_refuses_fails_its_fire(app, start, patch, caplog):
    patch(lambda entry, send: send())
    app.conf.beat_schedule["due"]["args"] = ["secret"] * 3
    [fire] = settle(start())
    assert fire.state == "failed"
    assert "secret" not in caplog.text


@on_redis
def test_a_key_that_holds_arguments_reaches_hooks_but_not_the_log(app, start, patch, caplog):
    caplog.set_level("INFO")
    seen = []
    patch(lambda entry, send: (seen.append(entry.name), send()))
    app.conf.beat_schedule = {"job('secret')": app.conf.beat_schedule["due"]}
    [fire] = settle(start())
    assert seen == ["job('secret')"]
    assert f"Sending due task {fire.name} (job)" in caplog.text
    assert "secret" not in caplog.text


@on_redis
def test_a_hook_may_send_an_entry_many_times(start, patch, broker):
    def hook(entry, send):
        for entry.args in (["acme"], ["globex"]):
            send()

    patch(hook)
    [fire] = settle(start())
    first, second = broker.drain()
    assert (first.payload[0], second.payload[0]) == (["acme"], ["globex"])
    assert first.headers["id"] == fire.task_id != second.headers["id"]
    assert "taskq_fire" not in second.headers


@on_redis
def test_a_subclass_is_called_or_told_that_it_is_not(start, broker, caplog):
    class Mixin:
        def reserve(self, entry): ...

    class Own(Mixin, Scheduler):
        def is_due(self, entry): ...

        def apply_async(self, entry, **options):
            entry.kwargs = {"c": 3}
            return super().apply_async(entry, **options)

    settle(start(Own))

    assert re.findall(r"(\S+) is never called", caplog.text) == ["Own.is_due", "Mixin.reserve"]
    assert [message.payload[1] for message in broker.drain()] == [{"c": 3}]


@on_redis
def test_without_hooks_nothing_more_is_stored(app, start, caplog):
    settle(start())
    assert manual.run_sql(app, fires.select().with_only_columns(fires.c.first_send)) == [(None,)]
    assert "never called" not in caplog.text
