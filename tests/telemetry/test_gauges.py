from sqlalchemy import event

from celery_taskq_beat import (
    CronScheduleSpec,
    create_schedule,
    create_schedules,
    get_schedule,
    schedule_once,
)
from celery_taskq_beat.store.reports import gauges
from celery_taskq_beat.telemetry import gauges as beat_gauges
from celery_taskq_beat.testing import ManualBeat
from tests.support.databases import execute
from tests.support.marks import on_servers
from tests.support.waiting import wait_until

FAILURES, DISABLED = "taskq.cron.consecutive_failures", "taskq.cron.disabled_schedules"


def test_gauges_follow_what_another_process_does(
    beat_on_each_store, task, measured, project, migrated_url
):
    beat = beat_on_each_store
    for name in ("a", "b"):
        create_schedule(task, 60, name=name, payload_factory="os.getcwd")  # It gives no dict.
    create_schedule(task, 60, name="c").disable()
    beat.advance(minutes=1)
    assert (measured(FAILURES), measured(DISABLED)) == ({("note",): 1}, {("note", "operator"): 1})
    beat.advance(minutes=3)
    assert measured(FAILURES) == {("note",): 3}
    assert measured(DISABLED) == {("note", "auto"): 2, ("note", "operator"): 1}

    project.write(taskq_url=migrated_url).python(
        """
        from celery_taskq_beat import get_schedule
        get_schedule(note, "a").enable()
        get_schedule(note, "b").delete()
        """
    )
    assert measured(FAILURES) == {("note",): 0}
    assert measured(DISABLED) == {("note", "auto"): 0, ("note", "operator"): 1}


def test_a_retired_schedule_is_not_counted(app, beat, measured):
    app.conf.beat_schedule = {"old": {"task": "note", "schedule": 60}}
    beat.tick()
    get_schedule("note", "old").disable()
    assert measured(DISABLED) == {("note", "operator"): 1}
    app.conf.beat_schedule = {}
    beat.restart()
    beat.tick()
    found = measured()
    assert found["taskq.beat.live"] == {(): 1}  # so the store was read
    assert DISABLED not in found


def test_a_stalled_beat_shows(beat_on_each_store, task, measured):
    beat = beat_on_each_store
    beat.tick()
    create_schedule(task, 60)
    create_schedule(task, 60, name="fired now").run_now()
    schedule_once(task, run_in=70)
    schedule_once(task, run_in=999)
    assert measured("taskq.beat.live") == {(): 1}

    def seen():
        names = ("beat.tick_age", "beat.live", "cron.backlog", "cron.backlog_age")
        found = measured()
        return [value for name in names for value in found[f"taskq.{name}"].values()]

    beat.clock.advance(100)
    assert seen() == [100, 0, 4, 100]
    beat.tick()
    assert seen() == [0, 1, 0, 0]


def test_a_slot_that_waits_its_turn_is_no_backlog(beat, task, measured):
    create_schedule(task, 60, overlap="buffer_all")
    assert len(beat.advance(minutes=5)) == 1
    assert measured("taskq.cron.backlog") == {}


def test_gauges_come_and_go_with_the_beat(beat, measured, caplog):
    for _ in range(2):
        beat.tick()
        assert measured("taskq.beat.live") == {(): 1}
        beat.restart()
        assert measured().keys() == {"taskq.beat.tick_duration"}
    assert not [record for record in caplog.records if record.name.startswith("opentelemetry")]


def test_a_provider_that_comes_after_the_start_is_served(beat, request):
    beat.tick()
    measured = request.getfixturevalue("measured")
    beat.tick()
    assert measured("taskq.beat.live") == {(): 1}


@on_servers
def test_gauges_are_silent_in_an_outage(app, migrated_url, proxy_to, measured, monkeypatch, caplog):
    monkeypatch.setattr(beat_gauges, "STORE_TIMEOUT", 1)
    proxy = proxy_to(migrated_url)
    with ManualBeat(app, url=proxy.url) as beat:
        beat.tick()
        assert "taskq.beat.live" in measured()
        proxy.stall()
        assert measured().keys() == {"taskq.beat.tick_age", "taskq.beat.tick_duration"}
        proxy.resume()
        wait_until(lambda: measured("taskq.beat.live"), "the gauges to come back")
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_no_gauge_reads_every_schedule(app, task, store_kind, migrated_url, database):
    app.conf.taskq_url = migrated_url
    create_schedules(CronScheduleSpec(task, "@yearly", name=str(n)) for n in range(3000))
    execute(migrated_url, f"ANALYZE {'TABLE ' * (store_kind == 'mysql')}taskq_schedules")
    sent = []
    with database.connect() as link:
        event.listen(link.executor, "before_cursor_execute", lambda *given: sent.append(given[2:4]))
        for read in (gauges.consecutive_failures, gauges.disabled_schedules, gauges.backlog):
            read(link)
        how = {"sqlite": "QUERY PLAN", "mysql": "FORMAT=TRADITIONAL"}.get(store_kind, "")
        plans = [
            link.executor.exec_driver_sql(f"EXPLAIN {how} {sql}", values).all()
            for sql, values in sent[:3]
        ]
    for plan, index in zip(plans, ("failing", "disabled", "due"), strict=True):
        if store_kind == "mysql":
            assert all(step.type == "range" for step in plan if step.table == "taskq_schedules")
        assert f"taskq_schedules_{index}" in str(plan)
