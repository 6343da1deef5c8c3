"""Beats and workers of 0.2.0 and of today share a store and a queue, and are replaced in turn."""

import subprocess
from collections import Counter
from pathlib import Path

import pytest

from celery_taskq_beat import list_fires, list_scheduled, schedule_once
from tests.support import services
from tests.support.databases import migrate
from tests.support.deployment import Deployment
from tests.support.marks import needs_celery, on_postgresql, on_rabbitmq
from tests.support.waiting import wait_until

RELEASE = "b36c7cd"
SOURCE = """
import celery_taskq_beat
from pathlib import Path

IS_OLD = "released" in Path(celery_taskq_beat.__file__).parts
app.conf.beat_schedule = {"often": {"task": "work", "schedule": 0.5, "args": ["slot"]}}


@app.task(name="work", bind=True, acks_late=True)
def work(self, key, retries=0):
    fire = celery_taskq_beat.current_fire()
    record(is_old=IS_OLD, what=[key, str(fire.slot), self.request.retries])
    if self.request.retries < retries:
        raise self.retry(countdown=0.05)
"""


@pytest.fixture
def old(tmp_path):
    """The environment of a process that runs the release."""
    folder, root = tmp_path / "released", Path(__file__).parents[2]
    folder.mkdir()
    command = ["git", "-C", root, "archive", RELEASE, "celery_taskq_beat"]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        services.missing(f"The repository's history, with commit {RELEASE}, is not here.")
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return {"PYTHONPATH": str(folder)}


@needs_celery(5, 7, "0.2.0 does not run")
@on_postgresql
@on_rabbitmq
def test_nothing_is_lost_or_doubled(project, app, broker, store_url, old):
    site, expected = Deployment(project, app, broker, store_url, SOURCE), Counter()
    project.taskq("migrate", "up", env=old)
    old_worker = project.worker(pool="prefork", env=old, wait=False)
    old_beat = project.beat(env=old)
    project.wait_for_runs(1, is_old=True)

    def add_work():
        for number in range(20):
            key = f"once {len(expected)}"
            lone = app.signature("work", [key, number % 3])
            second = app.signature("work", [f"{key} next", 1], immutable=True)
            schedule_once(lone | second if number % 4 == 0 else lone, run_in=number / 20)
            expected[key] = number % 3 + 1
            if number % 4 == 0:
                expected[f"{key} next"] = 2
        project.wait_for_runs(1, args=[key, 1])

    migrate(store_url)
    add_work()
    new_worker = project.worker(pool="prefork")
    add_work()
    new_beat = project.beat()
    add_work()
    old_beat.kill()
    add_work()
    # A further copy of everything so far meets workers of both kinds.
    for run in project.runs(retries=0):
        headers = run.headers | {"taskq_copy": 9}
        headers["taskq_task"] = {k: headers["taskq_task"][k] for k in ("fire", "task", "member")}
        app.send_task("work", run.args, task_id=run.id, headers=headers)
    wait_until(lambda: "is dropped" in new_worker.log, "a dropped copy")
    old_worker.terminate()
    add_work()
    wait_until(lambda: not any(list_fires(state="unsent")), "the old beat's last fires")
    wait_until(lambda: not any(list_scheduled()), "the last one-offs")
    new_beat.terminate()

    runs = site.runs_when_quiet()
    assert {run.is_old for run in runs} == {True, False}
    assert max(Counter(tuple(run.what) for run in runs).values()) == 1
    assert Counter(run.what[0] for run in runs if run.what[0] != "slot") == expected
    fires = list(list_fires())
    assert {fire.state for fire in fires} == {"succeeded"}
    slots = {str(fire.slot) for fire in fires if fire.source == "schedule"}
    assert slots == {run.what[1] for run in runs if run.what[0] == "slot"}
