"""The guard in real workers. Each pool has one worker, which all tests here share."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise
from uuid import uuid4

import pytest
from celery import chain, chord, group

from celery_taskq_beat.store import blocking
from tests.support.fires import SLOT, new_fire
from tests.support.marks import needs_celery
from tests.support.waiting import wait_until
from tests.support.worker_site import shared_site


@pytest.fixture(scope="class")
def shared(request, tmp_path_factory):
    pool, store, broker, backend = request.cls.setting
    settings = {"worker_pool_start_method": "spawn"} if pool == "spawn" else {}
    settings |= {"backend": backend, "result_chord_retry_interval": 0.1}
    with shared_site(tmp_path_factory.mktemp(pool), store, broker, **settings) as site:
        site.worker = site.project.worker(pool=pool.replace("spawn", "prefork"))
        yield site


@pytest.fixture
def site(shared):
    seen = len(shared.worker.log)
    yield shared
    print(shared.worker.log[seen:])


class AnyPool:
    def test_a_task_reads_its_fire_and_its_run_is_recorded(self, site):
        fire = site.fire("add", 1, 2, source="schedule", schedule_id=9, name="näme")
        row = site.wait_for(fire, "succeeded")
        [run] = site.runs_of(fire)
        assert run.fire == {
            "id": fire.id,
            "task_id": fire.task_id,
            "slot": str(SLOT),
            "source": "schedule",
            "actor": "add",
            "name": "näme",
            "schedule_id": 9,
            "run_key": None,
            "copy": 1,
        }
        assert (row.worker, row.started_at < row.finished_at) == ("worker0@test", True)
        assert site.result_of(fire) == ("SUCCESS", 3)

    def test_of_copies_sent_together_one_runs_with_its_callback(self, site):
        mark = uuid4().int % 10**9
        fire = site.send(site.add("add", mark, options={"link": site.s("add", (0,))}), 1, 2, 3)
        site.wait_for_drops(fire.task_id, 2)
        site.wait_for(fire, "succeeded")
        site.project.wait_for_runs(1, args=[mark, 0])
        site.wait_for(site.fire("add"), "succeeded")
        assert len(site.runs_of(fire)) == len(site.project.runs(args=[mark, 0], fire=None)) == 1

    def test_a_dropped_copy_leaves_a_failure_as_it_was(self, site):
        fire = site.fire("boom", options={"link_error": site.s("add", (404,), immutable=True)})
        row = site.wait_for(fire, "failed")
        assert row.error.startswith("ValueError: no\\x00 good xxx") and len(row.error) < 600
        site.send(fire, 2)
        site.send(fire, 3, expires=datetime.now(UTC) + timedelta(seconds=0.4), countdown=0.5)
        site.wait_for_drops(fire.task_id, 2)
        assert (site.result_of(fire)[0], site.signals_of(fire)) == ("FAILURE", ["task_failure"])
        assert len(site.project.runs(id=fire.task_id)) == len(site.project.runs(args=[404])) == 1
        assert site.row(fire) == row

    def test_retries_run_and_an_expired_copy_does_not_revoke_them(self, site):
        fire = site.fire("flaky", 0.4)
        site.started(fire)
        site.send(fire, 2, expires=datetime.now(UTC) + timedelta(seconds=0.2), countdown=0.25)
        assert site.wait_for(fire, "succeeded").retries == 2
        assert [run.retries for run in site.runs_of(fire)] == [0, 1, 2]
        assert (site.result_of(fire), site.signals_of(fire)) == (("SUCCESS", "at last"), [])

    def test_an_expired_fire_spares_later_ones_with_its_task_id(self, site):
        task_id = str(uuid4())
        expired = site.add("add", task_id=task_id)
        site.send(expired, expires=datetime.now(UTC) + timedelta(seconds=0.4), countdown=0.5)
        assert site.wait_for(expired, "expired").started_at is None
        site.wait_for_result(expired, "REVOKED")
        for fire in [site.fire("add", task_id=task_id) for _ in range(2)]:
            site.wait_for(fire, "succeeded")
        assert len(site.project.runs(id=task_id)) == 2

    def test_a_revoked_message_frees_its_fire(self, site):
        fire = site.add("add")
        assert site.app.control.revoke(fire.task_id, reply=True, limit=1, timeout=30)
        site.wait_for(site.send(fire), "revoked")
        assert not site.runs_of(fire)

    @pytest.mark.parametrize("is_canvas", [False, True])
    def test_a_fire_revoked_in_the_store_is_dropped_and_its_result_says_so(self, site, is_canvas):
        what = chain(site.s("add"), site.s("add")) if is_canvas else "add"
        fire = site.add(what, source="schedule", schedule_id=77)
        with site.database.connect() as link:
            blocking.revoke(link, [fire.id])
        site.wait_for_result(site.send(fire), "REVOKED")
        assert (site.runs_of(fire), site.row(fire).state) == ([], "revoked")

    @pytest.mark.parametrize(
        ("call", "state", "runs"),
        [
            (["ignoring"], "succeeded", 1),
            (["rejecting", True], "succeeded", 2),
            (["rejecting", False], "failed", 1),
        ],
    )
    def test_ignore_and_reject(self, site, call, state, runs):
        fire = site.fire(*call)
        site.wait_for(fire, state)
        assert len(site.runs_of(fire)) == runs

    def test_an_unknown_task_fails_once(self, site):
        fire = site.fire("nobody.knows")
        assert "NotRegistered" in site.wait_for(fire, "failed").error
        site.wait_for_result(fire, "FAILURE")
        site.app.backend.store_result(fire.task_id, None, "UNTOUCHED")
        site.send(fire, 2)
        site.wait_for(site.fire("add"), "succeeded")
        assert site.result_of(fire)[0] == "UNTOUCHED"

    def test_a_message_that_the_worker_may_not_read_fails(self, site):
        fire = site.fire("add", options={"serializer": "pickle"})
        assert "ContentDisallowed" in site.wait_for(fire, "failed").error

    def test_a_child_that_is_given_the_headers_is_no_part_of_the_fire(self, site):
        fire = site.fire("parent")
        site.wait_for(fire, "succeeded")
        [child] = site.project.wait_for_runs(1, id=site.result_of(fire)[1])
        assert (child.headers["taskq_fire"], child.fire) == (fire.id, None)

    def test_a_fire_that_the_store_does_not_know_runs(self, site):
        fire = site.add("add")
        site.change(fire, id=new_fire().id)
        site.wait_for_result(site.send(fire), "SUCCESS")


class StoppablePool(AnyPool):
    def test_a_hard_time_limit_fails_the_fire(self, site):
        fire = site.fire("gated", "never", options={"time_limit": 0.5})
        assert "TimeLimitExceeded" in site.wait_for(fire, "failed").error

    def test_terminate_reaches_the_winner_past_a_waiting_copy(self, site):
        fire = site.fire("gated", "never")
        site.started(fire)
        site.wait_for_drops(site.send(fire, 2).task_id)
        site.send(fire, 3, countdown=600)
        wait_until(
            lambda: site.worker.log.count(f"[{fire.task_id}] received") == 3, "the third copy"
        )
        site.app.control.revoke(fire.task_id, terminate=True)
        site.wait_for(fire, "revoked")


class Canvases:
    def test_a_nested_canvas_sent_twice_runs_each_task_once(self, site):
        def add(*args):
            return site.s("add", args)

        nested = group(add(1), add(2) | add(3), chord([add(4), add(5)], add(6))) | add(7) | add(8)
        fire = site.send(site.add(nested), 1, 2)
        site.wait_for(fire, "succeeded")
        runs = site.runs_of(fire)
        assert site.result_of(fire) == ("SUCCESS", 36)
        assert sorted(run.args[-1] for run in runs) == [1, 2, 3, 4, 5, 6, 7, 8]
        assert {run.fire["task_id"] for run in runs} == {fire.task_id}


class Redeliveries:
    def test_a_redelivery_waits_aside_while_the_first_delivery_lives(self, site):
        gate = uuid4().hex
        fire = site.fire("gated", gate)
        site.started(fire)
        site.send(fire, *[1] * 20)  # more than the worker prefetches
        site.wait_for(site.fire("add"), "succeeded")
        site.open(gate)
        site.wait_for_drops(fire.task_id, 20)
        assert (len(site.runs_of(fire)), site.result_of(fire)) == (1, ("SUCCESS", "through"))


class TestPrefork(StoppablePool, Canvases, Redeliveries):
    setting = ("prefork", "postgresql", "redis", "database")

    @pytest.mark.parametrize(
        ("how", "state", "runs"),
        [("task", "succeeded", 2), ("chord", "succeeded", 5), ("failure", "failed", 2)],
    )
    def test_a_replacement_carries_the_fire_on(self, site, how, state, runs):
        fire = site.send(
            site.add(chain(site.s("replacing", kwargs={"how": how}), site.s("add", (1,))))
        )
        lone = site.add("replacing", kwargs={"how": how})
        site.wait_for(site.send(lone, 1, 2), state)
        site.wait_for(fire, state)
        assert (len(site.runs_of(lone)), len(site.runs_of(fire))) == (
            runs,
            runs + (state != "failed"),
        )
        if state == "succeeded":
            assert (site.result_of(lone), site.result_of(fire)) == (("SUCCESS", 5), ("SUCCESS", 6))

    def test_fires_that_were_long_in_the_queue_run_one_at_a_time(self, site):
        fires = [site.add("lonely") for _ in range(4)]
        for fire in fires[:-1]:
            site.change(fire, seen_at=datetime.now(UTC) - timedelta(hours=2))
        site.wait_for(site.send(fires[0]), "succeeded")
        rows = [site.wait_for(fire, "succeeded") for fire in [*map(site.send, fires[1:])]]
        spans = sorted((row.started_at, row.finished_at) for row in rows)
        assert all(earlier[1] <= later[0] for earlier, later in pairwise(spans))

    @pytest.mark.parametrize(
        ("task", "state", "retries", "runs"),
        [
            ("dying", "lost", 0, 1),
            ("dying_requeued", "succeeded", 0, 2),
            pytest.param(
                "dying_retried", "succeeded", 1, 2, marks=needs_celery(5, 7, "it is not retried")
            ),
        ],
    )
    def test_a_killed_process_means_lost_unless_celery_tries_again(
        self, site, task, state, retries, runs
    ):
        row = site.wait_for(fire := site.fire(task), state)
        assert (row.retries, len(site.runs_of(fire))) == (retries, runs)
        assert ("WorkerLostError" in (row.error or "")) == (state == "lost")


class TestSpawn(StoppablePool, Canvases):
    setting = ("spawn", "mysql", "rabbitmq", "redis")


class TestSolo(AnyPool, Canvases):
    setting = ("solo", "sqlite", "redis", "redis")


class TestThreads(AnyPool, Redeliveries):
    setting = ("threads", "sqlite", "rabbitmq", "database")


class TestGevent(StoppablePool, Redeliveries):
    setting = ("gevent", "postgresql", "redis", "database")

    def test_a_flood_of_fires_is_acknowledged(self, site):
        queue = site.broker.queue("flood")
        worker = site.project.worker("-Q", queue, pool="gevent", concurrency=50)
        worker.freeze()
        options = {"queue": queue, "ignore_result": True}
        fires = [site.fire("note", options=options) for _ in range(150)]
        worker.thaw()
        for fire in fires:
            site.wait_for(fire, "succeeded")
        worker.kill()
        assert "Couldn't ack" not in worker.log

    @needs_celery(5, 5, "a greenlet cannot be terminated")
    def test_terminate_reaches_the_winner_past_a_waiting_copy(self, site):
        super().test_terminate_reaches_the_winner_past_a_waiting_copy(site)


class TestEventlet(AnyPool, Redeliveries):
    setting = ("eventlet", "postgresql", "rabbitmq", "redis")
