"""Each way in which a job stops: `status` names it and the cause, until the cause is gone."""

import logging

import pytest

from celery_taskq_beat import (
    create_schedule,
    get_schedule,
    list_fires,
    list_schedules,
    pause,
    resend,
    resume,
    schedule_once,
    set_limit,
)
from celery_taskq_beat.publisher.address import broker_address
from celery_taskq_beat.reports.health import status
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import fires, outcomes, tables
from celery_taskq_beat.store.reports.health import SCHEDULE_FINDINGS
from celery_taskq_beat.testing import ManualBeat
from tests.support.manual import change_fire, run_sql

CHARGE = "billing.charge"


@pytest.fixture
def beat(beat_on_each):
    return beat_on_each


@pytest.fixture
def flaky(app):
    @app.task(name="flaky", shared=False)
    def flaky():
        if flaky.is_broken:
            raise ValueError("no answer")

    flaky.is_broken = True
    return flaky


def kinds():
    return {each.kind for each in status().findings}


def finding(kind, handle=None):
    """Also checks that the finding names the schedule, and that its list has just that one."""
    found = status()
    assert not found.is_healthy
    [only] = [each for each in found.findings if each.kind == kind]
    if handle:
        assert [each.id for each in only.schedules] == [handle.id]
        assert f"{handle.actor} [{handle.name}]" in only.text
    if kind in SCHEDULE_FINDINGS:
        assert (only.rows, only.filters) == ("schedules", {"finding": kind})
        assert [each.id for each in list_schedules(finding=kind)] == [handle.id]
    return only


def hang(beat, task):
    """As a live worker shows it, which goes on renewing the lease."""
    far_ahead = beat.now.replace(year=2028)
    change_fire(task, state="running", started_at=beat.now, seen_at=far_ahead, worker="w")


def end(beat, task, state):
    change_fire(task, state=state, seen_at=beat.now, finished_at=beat.now, worker="w")
    beat.advance(0)


@pytest.mark.parametrize(
    ("overlap", "kind"), [("skip", "skipping"), ("buffer_one", "held"), ("buffer_all", "held")]
)
def test_slots_behind_a_hung_run(beat, overlap, kind):
    handle = create_schedule(CHARGE, 60, name="acme", overlap=overlap)
    [first] = beat.advance(60)
    hang(beat, first)
    assert beat.advance(minutes=3) == []
    assert "behind an unfinished fire" in finding(kind, handle).text
    assert kinds() == {kind}
    beat.inline = True
    end(beat, first, "succeeded")
    beat.advance(1)
    assert kinds() == set()


def test_a_short_overlap_is_no_finding(beat):
    create_schedule(CHARGE, 10, overlap="skip")
    hang(beat, *beat.advance(10))
    assert (beat.advance(30), kinds()) == ([], set())


def test_a_missed_night_until_the_schedule_fires_on_time(beat):
    handle = create_schedule(CHARGE, "0 * * * *", name="acme")
    beat.inline = True
    beat.clock.advance(hours=9, minutes=30)
    assert len(beat.advance(minutes=10)) == 1
    assert "missed slots" in finding("missed", handle).text
    beat.advance(minutes=20)
    assert kinds() == set()


def test_a_missed_month_until_it_is_backfilled(beat):
    start = beat.now
    handle = create_schedule(CHARGE, "0 9 1 * *", name="acme", catch_up="none")
    beat.inline = True
    beat.clock.advance(hours=5)
    assert beat.advance(days=5) == []
    finding("missed", handle)
    handle.backfill(start, beat.now)
    assert (len(beat.advance(1)), kinds()) == (1, set())


def test_slots_dropped_by_a_cap(beat):
    handle = create_schedule(CHARGE, 60, name="acme")
    set_limit(CHARGE, 1)
    schedule_once(CHARGE, run_in=1)
    [other] = beat.advance(1)
    assert beat.advance(minutes=2) == []
    assert "singleton or a cap" in finding("dropped", handle).text
    beat.inline = True
    end(beat, other, "succeeded")
    assert (len(beat.advance(60)), kinds()) == (1, set())


def test_a_fire_that_nobody_starts_for_31_hours(beat):
    handle = create_schedule(CHARGE, "5 8 1 * *", name="acme")
    [task] = beat.advance(minutes=5)
    change_fire(task, route="reports")
    beat.advance(hours=31)
    found = finding("not_started", handle)
    assert "not started for 1 d 7 h in the queue 'reports'" in found.text
    assert (found.rows, found.filters) == ("fires", {"state": "sent"})
    beat.run(task)
    assert kinds() == set()


def test_a_retry_that_nobody_starts(beat):
    handle = create_schedule(CHARGE, "5 8 1 * *", name="acme")
    [task] = beat.advance(minutes=5)
    change_fire(task, state="retrying", started_at=beat.now, retries=1)
    beat.advance(minutes=2)
    finding("retry_not_started", handle)
    end(beat, task, "succeeded")
    assert kinds() == set()


def test_a_fire_that_expired(beat):
    handle = create_schedule(CHARGE, "5 8 * * 1", name="acme")
    end(beat, *beat.advance(minutes=5), "expired")
    beat.advance(days=3)
    assert "expired" in finding("expired", handle).text
    beat.inline = True
    assert (len(beat.advance(days=4)), kinds()) == (1, set())


@pytest.mark.parametrize("state", ["expired", "suppressed"])
def test_a_one_off_that_never_ran(beat, state):
    schedule_once(CHARGE, run_in=1)
    end(beat, *beat.advance(1), state)
    assert CHARGE in finding(f"{state}_once").text
    beat.advance(days=1)
    assert kinds() == set()


def test_fires_that_keep_being_suppressed(beat):
    handle = create_schedule(CHARGE, 60, name="acme")
    beat.tick()
    for _ in range(3):
        assert kinds() == set()
        [task] = beat.advance(60)
        change_fire(task, state="unsent")
        with Runtime.of().writing() as link:
            fires.mark_suppressed(link, {task.id: "Its apply_async sent nothing."})
        beat.advance(0)
    assert "lock" in finding("suppressed", handle).text
    beat.run(*beat.advance(60))
    assert kinds() == set()


def test_a_task_that_fails_every_night(taskq, beat, flaky):
    handle = create_schedule(flaky, "0 3 * * *", name="acme")
    beat.inline = True
    beat.advance(days=1)
    assert finding("last_run_failed", handle).severity == "warning"
    assert "ealthy" not in taskq.text("status") and not taskq.json("status")["healthy"]
    taskq("status --strict", exits=1)
    beat.advance(days=2)
    assert finding("keeps_failing", handle).severity == "problem"
    assert "runs failed or were lost: flaky [acme]" in taskq.text("status", exits=1)
    assert "3 in a row" in taskq.text("show flaky --name acme")
    flaky.is_broken = False
    resend(handle.history(1)[0].id)
    beat.advance(1)
    assert taskq.text("status --strict").startswith("Healthy.")


def test_a_failing_schedule_that_is_disabled_on_purpose_is_no_finding(beat, flaky):
    handle = create_schedule(flaky, "0 3 * * *", name="acme", expect_success_within="1d")
    beat.inline = True
    beat.advance(days=3)
    assert kinds() == {"keeps_failing", "success_overdue", "failed"}
    handle.disable()
    assert kinds() == {"failed"}


def test_many_schedules_lead_to_their_list(taskq, beat, flaky):
    for name in "abcd":
        create_schedule(flaky, 3600, name=name)
    create_schedule(CHARGE, 3600)
    beat.run(*beat.advance(hours=1))
    assert "and more (`celery taskq list --finding last_run_failed`)" in taskq.text("status")
    listed = taskq.json("list --finding last_run_failed")
    assert [(each["name"], each["failed_in_a_row"]) for each in listed] == [(n, 1) for n in "abcd"]
    assert "keeps_failing" in taskq.error("list --finding keep_failing")


def test_counting_that_breaks_is_a_finding_and_stops_no_fire(beat, monkeypatch, caplog):
    create_schedule(CHARGE, 60)
    beat.inline = True
    with monkeypatch.context() as patch:
        patch.setattr(outcomes, "uncounted", lambda *_: 1 / 0)
        patch.setattr(ManualBeat, "_count_outcomes", lambda _: None)  # as in a real beat
        assert len(beat.advance(minutes=6)) == 6
    assert kinds() == {"counting_behind"} and "cannot be counted" in caplog.text
    beat.advance(0)
    assert kinds() == set()


def test_a_run_whose_worker_died(beat):
    handle = create_schedule(CHARGE, "5 8 * * *", name="acme")
    [task] = beat.advance(minutes=5)
    change_fire(task, state="running", started_at=beat.now, seen_at=beat.now)
    beat.advance(60)
    assert finding("lost", handle).filters == {"state": "lost"}
    assert handle.refresh().failed_in_a_row == 1
    beat.inline = True
    resend(next(list_fires(state="lost")).id)
    assert (len(beat.advance(1)), kinds()) == (1, set())


def test_an_overdue_success_of_a_run_that_hangs(beat):
    handle = create_schedule(CHARGE, "0 9 * * *", name="acme", expect_success_within="26h")
    beat.run(*beat.advance(hours=1))
    [second] = beat.advance(hours=24)
    hang(beat, second)
    beat.advance(hours=1, minutes=59)
    assert kinds() == set()
    beat.advance(minutes=11)
    found = finding("success_overdue", handle)
    assert found.severity == "problem" and "overdue by 10 min" in found.text
    handle.update(expect_success_within="27h")
    beat.advance(0)
    assert kinds() == set()
    beat.advance(hours=1)
    finding("success_overdue", handle)
    end(beat, second, "succeeded")
    assert kinds() == set()


def test_every_entry_is_refused(app, taskq, beat, caplog):
    entry = {"task": CHARGE, "schedule": 60}
    app.conf.beat_schedule = {"acme": entry}
    beat.tick()
    beat.restart()
    app.conf.beat_schedule = {"acme": entry | {"schedule": "61 * * * *"}}
    with caplog.at_level(logging.WARNING):
        beat.tick()
    assert "'acme' of 'billing.charge' is no longer declared" in caplog.text
    assert "entry 'acme' will not run" in finding("invalid_declarations").text
    assert "61" in taskq.text("status", exits=1)
    beat.restart()
    app.conf.beat_schedule = {"acme": entry}
    beat.tick()
    assert (get_schedule(CHARGE, "acme").state, kinds()) == ("enabled", set())


@pytest.mark.parametrize("actor", [None, CHARGE])
def test_a_pause_is_a_finding_and_makes_nothing_overdue(taskq, beat, actor):
    create_schedule(CHARGE, 600, name="acme")
    schedule_once(CHARGE, run_in=5)
    beat.inline = True
    pause(actor, note="Moving the database")
    assert beat.advance(minutes=30) == []
    assert "Moving the database" in finding("paused").text and kinds() == {"paused"}
    assert taskq.text("status").startswith("NEEDS A LOOK")
    resume(actor)
    assert kinds() == set()
    assert (len(beat.advance(1)), kinds()) == (4, set())


def test_a_beat_that_ignores_a_pause(app, taskq, beat):
    beat.tick()
    pause(CHARGE)
    [ours] = run_sql(app, tables.beats.select())
    run_sql(
        app, tables.beats.insert().values(ours._asdict() | {"id": "old@host", "revision": None})
    )
    assert "old@host" in finding("pause_ignored").text
    assert taskq.text("status", exits=1).startswith("NOT HEALTHY")
    resume(CHARGE)
    assert "pause_ignored" not in kinds()
    beat.advance(31)
    pause(CHARGE)
    assert kinds() == {"paused"}


def test_beats_that_send_to_different_brokers(app, taskq, beat, migrated_url, caplog):
    app.conf.broker_url = "amqp://app:s3cret@production.invalid/main"
    beat.tick()
    app.conf.broker_url = "amqp://app:s3cret@staging.invalid/main"
    with ManualBeat(app, url=migrated_url, clock=beat.clock) as staging:
        staging.tick()
        for _ in range(2):
            beat.advance(5)
        text = taskq.text("status", exits=1) + taskq.text("status --json", exits=1)
        assert finding("brokers_differ").severity == "problem"
        assert "amqp://production.invalid:5672/main" in text and "staging.invalid" in text
        errors = [each for each in caplog.records if each.levelname == "ERROR"]
        assert len({each.getMessage() for each in errors}) == len(errors) == 2
        assert "s3cret" not in text + caplog.text + str(run_sql(app, tables.beats.select()))
        staging.restart()
        assert kinds() == set()


def test_another_apps_calls_work_and_its_sync_is_refused(app, taskq, beat):
    beat.tick()
    app.main = "web"
    create_schedule(CHARGE, 60)
    schedule_once(CHARGE, run_in=1)
    assert kinds() == {"other_app"}
    assert taskq.text("status").startswith("Healthy, with 1 warning.")
    assert "sync --adopt" in taskq.error("sync")


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("pyamqp://guest:guest@127.0.0.1//", "amqp://localhost:5672/"),
        ("amqp://other:pw@LOCALHOST:5672/%2F?heartbeat=5", "amqp://localhost:5672/"),
        ("amqp://app:123/s3@cr?et@mq/shop", "amqp://mq:5672/shop"),
        ("redis://:s3;cret@cache", "redis://cache:6379/0"),
        ("redis://cache:6379/0?password=s3cret", "redis://cache:6379/0"),
        ("redis://cache/1?password=s3@cret", "redis://"),
        ("amqp://u:p@b;amqp://u:p@a", "amqp://a:5672/;amqp://b:5672/"),
        (["amqp://u:p@a", "amqp://u:p@b"], "amqp://a:5672/;amqp://b:5672/"),
    ],
)
def test_a_brokers_address_has_one_spelling_and_no_secret(app, url, address):
    app.conf.broker_url = url
    assert broker_address(app) == address
    app.conf.broker_transport_options = {"global_keyprefix": "staging"}
    assert broker_address(app) == f"{address} global_keyprefix=staging"
