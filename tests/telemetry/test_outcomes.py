"""Beats count how fires ended: once each, into tallies, signals and metrics."""

from datetime import timedelta

import pytest

from celery_taskq_beat import (
    OneOff,
    create_schedule,
    get_schedule,
    list_schedules,
    pause,
    schedule_many,
    schedule_once,
)
from celery_taskq_beat.store import outcomes, tables
from celery_taskq_beat.testing import ManualBeat
from tests.support.manual import change_fire, run_sql


@pytest.fixture
def beat(beat_on_each_store):
    return beat_on_each_store


@pytest.fixture
def job(app):
    @app.task(name="job", shared=False)
    def job(secret=None):
        if job.is_broken:
            raise ValueError(f"cannot bill {secret}")

    job.is_broken = True
    return job


def signalled(announced, event):
    return [fields for fields in announced.signals if fields["event"] == event]


def test_the_tally_outlasts_pruning_and_restarts(app, beat, job):
    handle = create_schedule(job, "0 3 * * 1")
    assert (handle.last_succeeded_at, handle.failed_in_a_row) == (None, 0)
    beat.inline, job.is_broken = True, False
    [success] = beat.advance(weeks=1)
    job.is_broken = True
    for _ in range(8):
        beat.advance(weeks=1)
    beat.restart()
    beat.advance(hours=2)
    assert "succeeded" not in {fire.state for fire in handle.history()}
    for seen in (handle.refresh(), get_schedule(job), *list_schedules(), handle.update(tags=["a"])):
        assert (seen.last_succeeded_at, seen.failed_in_a_row) == (success.slot, 8)
    job.is_broken = False
    [success] = beat.advance(weeks=1)
    assert (handle.refresh().last_succeeded_at, handle.failed_in_a_row) == (success.slot, 0)


def test_a_deleted_schedules_tally_goes(app, beat, job):
    gone, kept = (create_schedule(job, 3600, name=name) for name in "ab")
    beat.run(*beat.advance(hours=1))
    gone.delete()
    beat.advance(minutes=30)
    assert [row.schedule_id for row in run_sql(app, tables.tallies.select())] == [kept.id]


def test_two_beats_announce_each_failure_once(app, beat, job, announced, migrated_url, monkeypatch):
    monkeypatch.setattr(outcomes, "PAGE", 3)
    with ManualBeat(app, url=migrated_url, clock=beat.clock) as other:
        schedule_many([OneOff(job, run_in=1, run_key=f"k{n}") for n in range(10)])
        fired = beat.advance(1)
        other.run(*fired[5:])
        beat.run(*fired[:5])  # They end at the same instant, and have lower ids.
        for each in (other, beat) * 3:
            each.advance(7)
        keys = [fields["run_key"] for fields in signalled(announced, "run failed")]
        assert sorted(keys) == [f"k{n}" for n in range(10)]
        beat.advance(minutes=3)
        beat.advance(minutes=3)
        assert run_sql(app, tables.counted.select()) == []


def test_an_end_that_commits_late_is_counted(app, beat, job):
    handle = create_schedule(job, 3600)
    [task] = beat.advance(hours=1)
    stamped = beat.now
    beat.advance(10)
    change_fire(task, state="failed", seen_at=stamped, finished_at=stamped)
    beat.advance(10)
    assert handle.refresh().failed_in_a_row == 1


def test_history_from_before_an_upgrade_is_tallied_but_not_announced(app, beat, job, announced):
    handle = create_schedule(job, 3600)
    beat.inline = True
    beat.advance(hours=2, minutes=5)
    run_sql(app, tables.tallies.delete())
    run_sql(app, tables.counted.delete())
    run_sql(app, tables.store.update().values(counting_began_at=None, counted_until=None))
    announced.signals.clear()
    beat.advance(10)
    assert (handle.refresh().failed_in_a_row, announced.signals) == (2, [])


def test_a_failure_is_signalled_with_its_error_which_stays_out_of_the_log(beat, job, announced):
    handle = create_schedule(job.s("card-4242"), 60, name="acme")
    beat.inline = True
    beat.advance(minutes=2)
    first, second = signalled(announced, "run failed")
    assert (first["sender"], first["name"], first["schedule_id"]) == ("job", "acme", handle.id)
    assert (first["failed_in_a_row"], second["failed_in_a_row"]) == (1, 2)
    assert "ValueError" in second["error"] and second["fire_id"] == handle.history()[0].id
    logged = [vars(record) for record in announced.records() if record.event == "run failed"]
    assert len(logged) == 2 and "4242" not in str(logged)


def test_a_lost_run_that_turns_up_ends_the_failures(app, beat, job, announced):
    handle = create_schedule(job, 3600)
    [task] = beat.advance(hours=1)
    change_fire(task, state="running", started_at=beat.now, seen_at=beat.now)
    beat.advance(60)
    [lost] = signalled(announced, "run lost")
    assert (lost["task_id"], handle.refresh().failed_in_a_row) == (task.task_id, 1)
    change_fire(task, state="succeeded")
    beat.advance(5)
    assert handle.refresh().failed_in_a_row == 0


def test_an_overdue_success_is_signalled_once_each_time(beat, job, announced, measured):
    handle = create_schedule(job, 600, expect_success_within="25m")
    beat.inline = True
    beat.advance(hours=2)
    [overdue] = signalled(announced, "success overdue")
    assert overdue["due_at"] == handle.created_at + timedelta(minutes=25)
    assert measured("taskq.cron.overdue_successes") == {("job",): 1}
    assert measured("taskq.health.findings")["success_overdue", "problem"] == 1
    job.is_broken = False
    [success] = beat.advance(minutes=10)
    assert measured("taskq.cron.overdue_successes") == {("job",): 0}
    assert measured("taskq.health.findings")["success_overdue", "problem"] == 0
    job.is_broken = True
    beat.advance(minutes=25)
    assert signalled(announced, "success overdue")[1]["last_succeeded_at"] == success.slot


def test_a_clock_that_was_ahead_hides_no_overdue_success(beat, job, announced):
    create_schedule(job, "0 3 * * *", expect_success_within="2d")
    beat.inline, job.is_broken = True, False
    beat.advance(days=1)
    true_time = beat.now
    beat.clock.set(true_time + timedelta(days=365))
    beat.advance(minutes=6)
    beat.clock.set(true_time + timedelta(minutes=6))
    job.is_broken = True
    announced.signals.clear()
    beat.advance(60)
    beat.advance(days=3)
    assert len(signalled(announced, "success overdue")) == 1
    assert len(signalled(announced, "run failed")) == 3


@pytest.mark.parametrize("lead", [10, 40, 70, 100, 86400])
def test_each_end_counts_once_when_the_clock_is_set_back(app, beat, job, announced, lead):
    handle = create_schedule(job, "@yearly")
    beat.advance(60)

    def fail(*run_keys):
        schedule_many(OneOff(job, run_in=0, run_key=key) for key in run_keys)
        return beat.advance()

    before, slow = fail("before", "slow")
    beat.run(before)
    beat.clock.set(beat.now + timedelta(seconds=lead))
    handle.run_now()
    beat.run(slow, *fail("ahead"))
    beat.advance(5)
    beat.clock.set(beat.now + timedelta(seconds=20))
    [uncounted] = fail("uncounted")
    ended = dict.fromkeys(("started_at", "finished_at", "seen_at"), beat.now)
    change_fire(uncounted, state="failed", **ended)
    beat.clock.set(beat.now - timedelta(seconds=lead + 20))
    beat.run(*fail("after"))
    for _ in range(30):
        beat.advance(5)

    keys = sorted(fields["run_key"] or "" for fields in signalled(announced, "run failed"))
    assert keys == ["", "after", "ahead", "before", "slow", "uncounted"]
    assert handle.refresh().failed_in_a_row == 1


def test_runs_are_measured_by_actor_and_outcome(app, beat, job, task, measured):
    schedule_many([OneOff(job, run_in=1), OneOff(task, run_in=1)])
    failing, slow = sorted(beat.advance(1), key=lambda each: each.actor)
    beat.advance(4)
    started_at = beat.now
    beat.run(failing)
    beat.advance(30)
    ended = {"seen_at": beat.now, "finished_at": beat.now}
    change_fire(slow, state="succeeded", started_at=started_at, **ended)
    beat.advance(5)
    runs = {labels: count for labels, count in measured("taskq.runs").items() if count}
    assert runs == {("job", "failed"): 1, ("note", "succeeded"): 1}
    assert measured("taskq.run.duration")["note",].sum == 30
    assert measured("taskq.run.queue_wait")["job",].sum == 4


@pytest.mark.parametrize("actor", [None, "job"])
def test_a_pause_is_no_backlog(beat, job, measured, actor):
    schedule_once(job, run_in=1)
    pause(actor)
    beat.advance(minutes=10)
    assert measured("taskq.cron.backlog_age") == {}
    assert measured("taskq.health.findings") == {("paused", "warning"): 1}
