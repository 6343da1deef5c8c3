"""A real beat and worker, through pytest-celery."""

import json
import time
from datetime import datetime, timedelta

import pytest

from celery_taskq_beat import list_fires, schedule_once
from tests.support.marks import on_postgresql, on_redis
from tests.support.waiting import wait_until


@pytest.fixture
def project_source():
    return """
    @app.task(name="add")
    def add(x, y):
        record()
        return x + y

    app.conf.beat_schedule = {"sum": {"task": "add", "schedule": 1, "args": [2, 3]}}
    """


def slot_of(run):
    return datetime.fromisoformat(run.headers["taskq_slot"]).timestamp()


def test_an_unchanged_beat_schedule_runs(celery_setup, celery_beat, project):
    runs = project.wait_for_runs(2, task="add")

    for run in runs:
        assert run.at >= slot_of(run)
        assert celery_setup.app.AsyncResult(run.id).get(timeout=30) == 5
        celery_setup.worker.assert_log_exists(f"add[{run.id}] succeeded")
    celery_beat.assert_log_exists("cron fired")
    wait_until(
        lambda: {run.id for run in runs} <= {f.task_id for f in list_fires(state="succeeded")},
        "history to show the runs",
    )


@on_postgresql
@on_redis
def test_restarts_keep_the_rhythm_and_repeat_nothing(celery_setup, celery_beat, project):
    project.wait_for_runs(1, task="add")

    celery_beat.restart()
    celery_setup.worker.restart()
    restarted = time.time()
    wait_until(lambda: any(slot_of(run) > restarted for run in project.runs()), "a later slot")

    slots = [slot_of(run) for run in project.runs()]
    assert len(slots) == len(set(slots))
    for slot in slots:
        assert slot - slots[0] == pytest.approx(round(slot - slots[0]), abs=1e-5)


@on_postgresql
@on_redis
def test_status_follows_the_beat(celery_beat, project):
    project.wait_for_runs(1, task="add")
    listed = json.loads(project.taskq("list", "--json").stdout)
    assert [(each["actor"], each["name"]) for each in listed] == [("add", "sum")]
    assert project.taskq("status", check=False).returncode == 0

    celery_beat.kill("SIGTERM")

    assert project.taskq("status", check=False).returncode != 0


@on_postgresql
@on_redis
class TestAShortVisibilityTimeout:
    @pytest.fixture
    def project_source(self):
        return 'app.conf.broker_transport_options["visibility_timeout"] = 2'

    def test_a_one_off_waits_in_the_store_and_runs_once(
        self, celery_setup, celery_beat, project, broker
    ):
        note = celery_setup.app.signature("note")
        entry = schedule_once(note, "due", run_in=timedelta(seconds=6))
        schedule_once(note, "later", run_in=timedelta(seconds=10))

        while True:
            is_held = broker.size() or entry.task_id in celery_setup.worker.logs()
            if time.time() >= entry.run_at.timestamp():
                break
            assert not is_held
            time.sleep(0.2)
        project.wait_for_runs(1, args=["later"])

        [run] = project.runs(args=["due"])
        assert run.id == entry.task_id
        assert run.at >= entry.run_at.timestamp()
        assert celery_setup.worker.logs().count(f"[{entry.task_id}] received") == 1
