from datetime import timedelta

from sqlalchemy import event

from celery_taskq_beat import (
    OneOff,
    create_schedule,
    schedule_many,
    schedule_once,
    set_limit,
)
from celery_taskq_beat.beat.liveness import Pulse
from celery_taskq_beat.reports.health import status
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import beats, tables
from celery_taskq_beat.store.reports import health
from celery_taskq_beat.store.reports.health import Count
from celery_taskq_beat.testing import ManualBeat
from tests.support.databases import execute
from tests.support.marks import on_sqlite

CHARGE = "billing.charge"


def stall(beat, **units):
    """Time passes with beat's heartbeat going and nothing claimed, as in a broker outage."""
    [alive] = status().beats
    beat.clock.advance(**units)
    with Runtime.of().writing() as link:
        beats.heartbeat(link, alive.id, alive.fingerprint)


def test_a_healthy_store(taskq, beat_on_each):
    beat_on_each.inline = True
    create_schedule(CHARGE, 60)
    schedule_once(CHARGE, run_in=3600)
    beat_on_each.advance(minutes=3)
    found = taskq.json("status")
    assert (found["healthy"], found["problems"], found["warnings"]) == (True, [], [])
    assert found["workers"]["report_back"] is True
    assert found["workers"]["last_report_at"] == found["now"] == "2027-03-01T08:03:00+00:00"
    assert "1 enabled One-offs 1 pending" in taskq.text("status")


def test_a_dead_beat(taskq, beat):
    beat.tick()
    beat.clock.advance(31)
    assert "No beat is alive" in taskq.text("status", exits=1)


def test_what_is_overdue_and_how_late(taskq, beat_on_each):
    beat_on_each.tick()
    create_schedule(CHARGE, 60, name="acme").run_now()
    schedule_once(CHARGE, run_in=120)
    stall(beat_on_each, seconds=59)
    assert status().is_healthy
    stall(beat_on_each, seconds=541)
    found = status()
    late = (found.overdue_schedules, found.overdue_one_offs, found.unsent_fires)
    assert [(it.count.value, it.late_by.seconds) for it in late] == [(1, 540), (1, 480), (1, 600)]
    assert "overdue by 9 min: billing.charge [acme]. Read" in taskq.text("status", exits=1)
    beat_on_each.advance(1)
    assert status().is_healthy


def test_a_held_slot_is_overdue_only_once_its_turn_has_long_come(beat_on_each):
    create_schedule(CHARGE, 60, overlap="buffer_all")
    [first] = beat_on_each.advance(minutes=5)
    assert (status().problems, status().waiting.held_schedules) == ((), Count(1))
    beat_on_each.run(first)
    assert not status().problems
    stall(beat_on_each, minutes=2)
    assert (status().overdue_schedules.count, status().waiting.held_schedules) == (
        Count(1),
        Count(),
    )


def test_blocked_one_offs_are_not_overdue_and_hide_none_that_are(beat_on_each, solo, monkeypatch):
    monkeypatch.setattr(health, "MOST", 5)
    set_limit("billing.decline", 0)
    schedule_many([OneOff(task, run_in=1) for task in (solo, "billing.decline") for _ in range(9)])
    [first] = beat_on_each.advance(minutes=5)
    beat_on_each.run(first)
    found = status()
    assert not found.problems
    assert found.waiting.blocked_actors == ("billing.decline", "solo")
    assert str(found.waiting.blocked_one_offs) == str(found.pending_one_offs) == "5+"
    assert found.caps == {"billing.decline": 0}
    beat_on_each.tick()
    schedule_once(CHARGE, run_in=1)
    stall(beat_on_each, minutes=2)
    assert status().overdue_one_offs.count == Count(1)


def test_unreadable_rows_and_retries_are_warnings(beat_on_each, migrated_url):
    create_schedule(CHARGE, "5 8 * * *", name="daily", payload_factory="no.such")
    create_schedule(CHARGE, 60, name="often", payload_factory="no.such")
    create_schedule(CHARGE, 3600, name="off").disable()
    create_schedule(CHARGE, 3600, name="by hand").run_now()
    schedule_once(CHARGE, run_in=1)
    for table in (tables.once, tables.fires):
        execute(migrated_url, table.update().values(payload=b"rubbish"))
    beat_on_each.advance(minutes=10)
    found = status()
    assert not found.problems
    assert found.waiting.postponed_one_offs == found.waiting.postponed_fires == Count(1)
    assert found.failing_schedules.examples == ((CHARGE, "daily"),)
    assert found.auto_disabled_schedules.examples == ((CHARGE, "often"),)
    assert (found.disabled_schedules, found.failed_fires) == (Count(2), Count(3))
    assert found.workers.report_back is None
    assert len(found.warnings) == 5


def test_silent_workers_are_told_from_a_queue_that_none_consumes(beat_on_each):
    schedule_many([OneOff(CHARGE, run_in=1), OneOff("billing.decline", run_in=2)])
    _, declined = beat_on_each.advance(minutes=2)
    assert status().workers.report_back is False
    assert "No worker reports back" in status().warnings[0]
    beat_on_each.run(declined)
    found = status()
    assert (found.workers.report_back, found.failed_fires) == (True, Count(1))
    assert "1 fire sent and not started for 1 min 59 s: billing.charge" in found.warnings[0]
    beat_on_each.advance(timedelta(days=1, seconds=1))
    assert [each.kind for each in status().findings] == ["not_started"]


@on_sqlite
def test_beats_with_different_declarations(app, taskq, beat_on_each, migrated_url):
    beat_on_each.tick()
    app.conf.beat_schedule = {"new": {"task": CHARGE, "schedule": 60}}
    with ManualBeat(app, url=migrated_url, clock=beat_on_each.clock) as newer:
        newer.tick()
        assert status().fingerprints_differ
        assert "stop the old beats" in taskq.text("status")


def test_a_missing_store_is_a_problem_and_is_not_created(taskq, tmp_path):
    assert taskq.json("status", exits=1)["store"]["state"] == "missing"
    assert not list(tmp_path.iterdir())


def test_an_unreachable_store_keeps_its_password(app, taskq, tmp_path):
    app.conf.taskq_url = f"postgresql://me:s3cret@/app?host={tmp_path}"  # a folder with no socket
    assert taskq.json("status", exits=1)["store"]["state"] == "unreachable"
    assert "s3cret" not in taskq.text("status", exits=1) + taskq.error("list")


def test_local_asks_only_for_this_hosts_pulse(app, taskq, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    app.conf.taskq_url = "not even a URL"
    assert "No beat" in taskq.text("status --local", exits=1)
    Pulse(app).touch()
    assert taskq.json("status --local")["healthy"]
    assert "stopped ticking" in taskq.text("status --local --max-age 0.000001", exits=1)


@on_sqlite
def test_no_query_scans_or_sorts_a_large_table(beat_on_each, solo):
    create_schedule(CHARGE, 60, payload_factory="no.such")
    schedule_many([OneOff(solo, run_in=1)] * 2)
    beat_on_each.advance(minutes=2)
    stall(beat_on_each, minutes=5)
    engine, statements = Runtime.of().database.engine, []
    event.listen(engine, "before_cursor_execute", lambda *call: statements.append(call[2:4]))
    status()
    with engine.connect() as connection:
        plans = [
            [step[-1] for step in connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {sql}", values)]
            for sql, values in list(statements)
        ]
    large = ("taskq_schedules", "taskq_once", "taskq_fires")
    plans = [plan for plan in plans if any(table in str(plan) for table in large)]
    assert len(plans) > 15
    for plan in plans:
        assert not [step for step in plan if step.removeprefix("SCAN ") in large], plan
        assert "USE TEMP B-TREE FOR ORDER BY" not in plan, plan
