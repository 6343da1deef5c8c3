"""Real workers that are killed, cut off from the store, or started in other ways."""

import signal
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from celery import chord

from celery_taskq_beat.model import RUN_LEASE
from celery_taskq_beat.store import runs
from tests.support.databases import execute, migrate, opened
from tests.support.marks import on_postgresql, on_rabbitmq, on_redis, on_sqlite
from tests.support.waiting import wait_until
from tests.support.worker_site import Site

COUNT_STATEMENTS = """
from sqlalchemy import Engine, event

@event.listens_for(Engine, "before_cursor_execute")
def count(_connection, _cursor, statement, *_):
    if "taskq_fires" in statement:  # A worker's reports on itself do not depend on its tasks.
        record("statement")
"""
REPORT_IMPORTS = """
import sys

@app.task(name="imports")
def imports():
    record(loaded=[name for name in ("sqlalchemy", "sqlite3") if name in sys.modules])
"""


@pytest.fixture
def make_site(project, broker):
    with ExitStack() as stack:
        yield lambda url, **more: stack.enter_context(closing(Site(project, broker, url, **more)))


def mark_lost_after_the_lease(url):
    clock = SimpleNamespace(now=lambda: datetime.now(UTC) + RUN_LEASE + timedelta(seconds=1))
    with opened(url, clock=clock) as database, database.connect() as link:
        return runs.mark_lost(link)


@on_redis
@pytest.mark.parametrize("backend", ["redis", "database"])
def test_a_half_sent_chord_that_is_sent_again_ends_once(make_site, migrated_url, backend):
    site = make_site(migrated_url, backend=backend, result_chord_retry_interval=0.1)
    worker = site.project.worker(pool="threads", wait=False)
    unheard = site.broker.queue("unheard")

    def canvas(queue):
        header = [site.s("add", (1,)), site.s("add", (2,), queue=queue)]
        return chord(header, site.s("add", (10,)) | site.s("add", (100,)))

    # The second task of the first copy never reaches a worker.
    fire = site.add(canvas(unheard))
    worker.wait_for_log(" ready.")
    site.started(site.send(fire))
    site.rewrite(fire, canvas(site.broker.queue()))
    site.wait_for(site.send(fire, 2), "succeeded")
    site.wait_for_drops(site.runs_of(site.send(fire, 3))[0].id, 2)

    ran = [(run.args[-1], run.fire["copy"]) for run in site.runs_of(fire)]
    assert (ran[:2], [number for number, _ in ran[2:]]) == ([(1, 1), (2, 2)], [10, 100])
    assert site.result_of(fire) == ("SUCCESS", 113)


@on_redis
@on_postgresql
def test_a_run_costs_two_statements_at_most_and_another_task_none(make_site, migrated_url):
    site = make_site(migrated_url, backend="redis", source=COUNT_STATEMENTS)
    site.project.worker(pool="prefork", concurrency=1)
    site.app.send_task("note")
    site.project.wait_for_runs(1)
    assert not site.project.runs("statement")
    site.wait_for(site.fire("add"), "succeeded")
    before = len(site.project.runs("statement"))
    for fire in [site.fire("add") for _ in range(10)]:
        site.wait_for(fire, "succeeded")
    assert len(site.project.runs("statement")) - before <= 20


@on_postgresql
@on_rabbitmq
def test_a_killed_workers_runs_are_lost_and_a_late_ack_runs_again(make_site, migrated_url):
    site = make_site(migrated_url)
    doomed = site.project.worker(pool="prefork")
    acked, unacked = site.fire("spin", "never"), site.fire("gated", "gate")
    site.started(acked), site.started(unacked)
    heir = site.project.worker()
    doomed.kill()
    site.open("gate")
    heir.wait_for_log(f"[{unacked.task_id}] received")
    site.wait_for(site.fire("add"), "succeeded")
    assert len(site.runs_of(unacked)) == 1

    assert mark_lost_after_the_lease(migrated_url) == 2
    assert site.wait_for(unacked, "succeeded").worker == "worker1@test"
    assert (site.row(acked).state, len(site.runs_of(unacked))) == ("lost", 2)


@on_postgresql
def test_a_cold_shutdown_cuts_off_runs_and_leaves_the_prefetched_to_others(make_site, migrated_url):
    # Without this setting, Celery 5.3.0 acknowledges the late task whose process it has ended.
    site = make_site(migrated_url, task_reject_on_worker_lost=True)
    doomed = site.project.worker(pool="prefork", concurrency=2)
    acked, unacked = site.fire("spin", "never"), site.fire("gated", "gate")
    site.started(acked), site.started(unacked)
    prefetched = site.fire("add")
    doomed.wait_for_log(f"[{prefetched.task_id}] received")
    doomed.send(signal.SIGQUIT)
    doomed.wait()
    mark_lost_after_the_lease(migrated_url)  # Some versions of Celery tell nobody of such an end.
    site.open("gate")
    site.project.worker()

    site.wait_for(unacked, "succeeded"), site.wait_for(prefetched, "succeeded")
    assert site.row(acked).state == "lost"
    assert [len(site.runs_of(fire)) for fire in (acked, unacked, prefetched)] == [1, 2, 1]


@on_redis
@on_postgresql
def test_a_task_that_never_yields_keeps_its_lease(make_site, migrated_url):
    source = """
import ctypes
from datetime import timedelta

from celery_taskq_beat.worker import keeper

keeper.RUN_RENEWAL = timedelta(seconds=0.5)

@app.task(name="hold_the_gil")
def hold_the_gil(_):
    note_run()
    ctypes.PyDLL(None).sleep(600)
"""
    site = make_site(migrated_url, source=source)
    fires = []
    for pool, task in {"gevent": "spin", "solo": "spin", "prefork": "hold_the_gil"}.items():
        queue = site.broker.queue(pool)
        site.project.worker("-Q", queue, pool=pool, concurrency=1, wait=False)
        fires.append(site.fire(task, "never", options={"queue": queue}))
    for fire in fires:
        started_at = site.wait_for(fire, "running").started_at
        wait_until(lambda f=fire, at=started_at: site.row(f).seen_at > at, "a renewal")


@on_redis
@on_postgresql
@pytest.mark.parametrize(
    ("pool", "fault"), [("prefork", "stall"), ("gevent", "stall"), ("solo", "refuse")]
)
def test_without_the_store_fires_wait_and_other_tasks_run(
    make_site, migrated_url, proxy_to, pool, fault
):
    proxy = proxy_to(migrated_url)
    site = make_site(migrated_url, backend="redis", taskq_url=proxy.url)
    site.project.worker(pool=pool)
    getattr(proxy, fault)()
    fires = [site.send(site.add("add", options={"time_limit": 1.5}), 1, 2) for _ in range(50)]
    site.app.send_task("note")
    assert [run.task for run in site.project.wait_for_runs(1, timeout=30)] == ["note"]

    proxy.resume()
    for fire in fires:
        site.wait_for(fire, "succeeded"), site.wait_for_drops(fire.task_id)
    assert len(site.project.runs(task="add")) == len(fires)


@on_redis
@on_sqlite
def test_a_busy_file_lets_no_copy_through(make_site, migrated_url):
    site = make_site(migrated_url)
    worker = site.project.worker(pool="threads")
    fire = site.fire("add")
    site.wait_for(fire, "succeeded")
    with site.database.transaction():
        site.send(fire, 2)
        worker.wait_for_log("Fires wait")
    site.wait_for_drops(fire.task_id)
    assert len(site.runs_of(fire)) == 1


@on_redis
def test_the_default_store_follows_the_schedule_file_and_is_never_created(
    make_site, project, tmp_path
):
    elsewhere = tmp_path / "elsewhere.sqlite3"
    migrate(f"sqlite:///{elsewhere}")
    site = make_site(f"sqlite:///{elsewhere}", taskq_url=None, worker_max_tasks_per_child=1)
    site.project.worker("-s", "custom", pool="prefork")
    early = site.fire("add")
    site.wait_for_result(early, "SUCCESS")
    assert not list(project.folder.glob("*.sqlite3"))

    (project.folder / "custom.sqlite3").symlink_to(elsewhere)
    later = site.send(site.add("add"), 1, 2)
    site.wait_for(early, "succeeded"), site.wait_for(later, "succeeded")
    site.wait_for_drops(later.task_id)


@on_redis
@on_sqlite
def test_importing_the_package_is_enough_and_a_stopping_worker_records_all(make_site, migrated_url):
    site = make_site(migrated_url)
    script = "from proj import app; app.Worker(pool='solo', loglevel='INFO').start()"
    worker = site.project.spawn("embedded", "-c", script)
    fire = site.send(site.add("add"), 1, 2)
    site.wait_for_drops(fire.task_id)
    worker.terminate()
    assert site.row(fire).state == "succeeded"


@on_redis
def test_a_worker_that_meets_no_fire_loads_no_database_library(project, broker, app):
    project.write(REPORT_IMPORTS, **broker.settings).worker()
    app.conf.update(broker.settings)
    app.send_task("imports")
    assert project.wait_for_runs(1)[0].loaded == []


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("app.conf.taskq_pending_timout = 5", "Did you mean 'taskq_pending_timeout'?"),
        ("app.conf.taskq_url = 'postgress://u:secret@h/d'", "Did you mean 'postgresql'?"),
        ("@app.task(singleton=True)\ndef bill(): pass", "only an Actor obeys"),
    ],
)
def test_a_wrong_setup_stops_the_worker_with_its_reason(project, source, message):
    worker = project.write(source).worker(wait=False)
    assert worker.wait() == 1
    assert message in worker.log
    assert "Traceback" not in worker.log and "secret" not in worker.log


@on_redis
def test_a_project_that_never_imports_the_package_is_recorded_under_an_embedded_beat(
    project, broker
):
    schedule = {"often": {"task": "note", "schedule": 0.3}}
    project.write(**broker.settings, beat_schedule=schedule)
    project.worker("-B", "--scheduler", "taskq", "-s", "custom", pool="prefork", concurrency=1)
    task_id = project.wait_for_runs(1)[0].id
    url = f"sqlite:///{project.folder}/custom.sqlite3"
    ended = "SELECT task_id FROM taskq_fires WHERE state = 'succeeded'"
    wait_until(lambda: (task_id,) in execute(url, ended), "the run to be recorded")
