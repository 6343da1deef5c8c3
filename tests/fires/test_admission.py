from datetime import timedelta

import pytest
from celery import Celery, Task, chain
from sqlalchemy import create_engine

from celery_taskq_beat import (
    Actor,
    ConfigurationError,
    MaxPendingExceeded,
    OneOff,
    OverlapRefused,
    SingletonCollision,
    create_schedule,
    get_limit,
    get_schedule,
    list_fires,
    list_scheduled,
    schedule_many,
    schedule_once,
    set_limit,
)
from celery_taskq_beat.rules.attempts import Outcome
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store.engine.database import parse_url
from celery_taskq_beat.worker.guard import Guard
from tests.support.fires import delivery
from tests.support.manual import START, at, events, names, slots, statements
from tests.support.marks import on_servers, on_sqlite


class Worker:
    """Runs each fire for as long as `seconds` says, renewing its lease as time passes."""

    def __init__(self, beat, seconds):
        self.ran = []
        self._beat, self._seconds, self._running = beat, seconds, {}

    def work_until(self, end):
        self._beat.tick()
        guard = Guard(Runtime.of(self._beat.app), "worker")
        while self._beat.now < end:
            for attempt, ends_at in list(self._running.items()):
                if ends_at <= self._beat.now:
                    guard.finish(attempt, Outcome("succeeded"))
                    del self._running[attempt]
            guard.renew(list(self._running))
            for task in self._beat.advance():
                attempt = delivery(task.message.fire)
                if guard.start(attempt).action == "run":
                    self.ran.append(task)
                    self._running[attempt] = self._beat.now + timedelta(seconds=self._seconds(task))
            self._beat.clock.advance(10)
        guard.close()
        return self.ran


@pytest.mark.parametrize(
    ("overlap", "expected"),
    [
        ("allow", ["00:01 at 01:00", "00:02 at 02:00", "00:03 at 03:00", "00:04 at 04:00"]),
        ("skip", ["00:01 at 01:00", "00:04 at 04:00"]),
        ("buffer_one", ["00:01 at 01:00", "00:03 at 03:30", "00:04 at 04:00"]),
        ("buffer_all", ["00:01 at 01:00", "00:02 at 03:30", "00:03 at 03:40", "00:04 at 04:00"]),
        ("cancel_other", ["00:01 at 01:00", "00:03 at 03:30", "00:04 at 04:00"]),
    ],
)
@pytest.mark.parametrize("catch_up", ["all", "none"])
def test_overlap_behind_a_run_of_150_seconds(beat, overlap, expected, catch_up):
    handle = create_schedule("note", "* * * * *", overlap=overlap, catch_up=catch_up)
    worker = Worker(beat, lambda task: 150 if task.slot == at("00:01") else 10)
    ran = worker.work_until(at("00:04:30"))
    assert [f"{task.slot:%H:%M} at {task.sent_at:%M:%S}" for task in ran] == expected
    assert sum(skip.slots for skip in handle.skipped() if skip.reason == "overlap") == 4 - len(ran)


def test_cancel_other_revokes_what_has_not_started(beat, tasks):
    handle = create_schedule("note", "* * * * *", overlap="cancel_other")
    beat.run(*beat.advance(minutes=3))
    assert [fire.state for fire in handle.history()] == ["succeeded", "revoked", "revoked"]
    assert len(tasks.ran) == 1


@pytest.mark.parametrize(("cap", "states"), [(0, ["sent"]), (1, ["sent", "revoked"])])
def test_cancel_other_revokes_only_for_a_slot_that_a_cap_admits(beat, cap, states):
    handle = create_schedule("note", "* * * * *", overlap="cancel_other")
    beat.advance(minutes=1)
    set_limit("note", cap)
    beat.advance(minutes=1)
    assert [fire.state for fire in handle.history()] == states
    assert [skip.reason for skip in handle.skipped()] == ["max_pending"] * (not cap)


def test_cancel_other_keeps_a_singletons_place_from_other_schedules(beat, tasks):
    actor = tasks.add("solo", base=Actor, singleton=True)
    rival = create_schedule(actor, "2 * * * *", name="rival")
    handle = create_schedule(actor, "* * * * *", name="own", overlap="cancel_other")
    assert names(beat.advance(minutes=2)) == ["own", "own"]
    assert [fire.state for fire in handle.history()] == ["sent", "revoked"]
    rival.run_now(force=True)
    beat.advance(minutes=1)
    assert [fire.state for fire in handle.history()] == ["sent", "revoked"]
    assert [skip.reason for skip in handle.skipped()] == ["singleton"]


def test_a_fire_that_no_worker_starts_stops_blocking(beat):
    create_schedule("note", "*/25 * * * *", overlap="skip")
    assert slots(beat.advance(hours=1, minutes=30)) == ["00:25", "01:25"]


def test_a_dead_workers_run_is_lost_and_frees_the_schedule(beat):
    handle = create_schedule("note", "* * * * *", overlap="skip")
    Worker(beat, lambda _: 999).work_until(at("00:01:10"))
    assert slots(beat.advance_to(at("00:02"))) == ["00:02"]
    assert [fire.state for fire in handle.history()] == ["sent", "lost"]


def test_a_singleton_is_one_across_all_sources(beat, tasks, caplog):
    actor = tasks.add("solo", base=Actor, singleton=True)
    handles = [create_schedule(actor, "* * * * *", name=name) for name in "ab"]
    schedule_once(actor, run_at=at("00:01:30"), run_key="waits")
    (first,) = beat.advance(minutes=2)
    for call in (actor.delay, handles[1].run_now):
        with pytest.raises(SingletonCollision, match="'solo' is a singleton"):
            call()
    suppressed = handles[1].refresh()
    assert (suppressed.consecutive_failures, suppressed.last_fired_at) == (0, None)
    assert suppressed.next_slot == at("00:03")
    assert [e.detection_path for e in events(caplog, "singleton-collision")][:2] == [
        "batch",
        "store",
    ]
    beat.run(first)
    assert [task.run_key for task in beat.tick()] == ["waits"]
    handles[0].run_now(force=True)
    assert names(beat.tick()) == ["a"]


def test_a_suppressed_slot_is_no_strike_even_if_its_factory_fails(beat, tasks):
    actor = tasks.add("solo", base=Actor, singleton=True)
    handle = create_schedule(actor, 60, payload_factory="no.such")
    actor.delay()
    beat.advance(minutes=5)
    assert (handle.refresh().consecutive_failures, len(handle.skipped())) == (0, 5)


def test_caps(beat, tasks):
    actor = tasks.add("capped", base=Actor, max_pending=2)
    handle = create_schedule(actor, "* * * * *")
    results = [actor.delay(n) for n in range(2)]
    for call in (actor.delay, lambda: handle.run_now(force=True)):
        with pytest.raises(MaxPendingExceeded, match="cap of 2"):
            call()
    assert [task.task_id for task in beat.advance(minutes=1)] == [result.id for result in results]
    assert [skip.reason for skip in handle.skipped()] == ["max_pending"]
    assert set_limit(actor, 3) == get_limit("capped") == ("capped", 3, 2)
    assert slots(beat.advance(minutes=2)) == ["00:02"]


def test_a_stored_cap_binds_plain_tasks_and_one_offs_wait_in_order(app, beat):
    set_limit("note", 0)
    schedule_many(OneOff("note", [n], run_in=n / 1000) for n in range(700))
    schedule_once("other", run_in=1)
    assert [task.actor for task in beat.advance(5)] == ["other"]
    set_limit("note", 2)
    assert [task.args for task in beat.advance(5)] == [[0], [1]]
    assert len(list(list_scheduled())) == 698
    set_limit("note", None)
    assert len(beat.advance()) == 698


def test_unique_for(beat, tasks):
    beat.inline = True
    actor = tasks.add("sync", base=Actor, unique_for=timedelta(hours=6))
    first, second = (actor.apply_async(identity_key="acme") for _ in range(2))
    assert (first.was_existing, second.was_existing, second.id) == (False, True, first.id)
    assert not any(
        result.was_existing
        for result in (actor.delay(), actor.delay(), actor.apply_async(identity_key="x"))
    )
    create_schedule(actor, "0 5 * * *", identity_key="acme")
    schedule_once(actor, run_at=at("10:00"), identity_key="acme")
    slot = beat.advance_to(at("10:59"))[-1]
    assert (slot.source, actor.apply_async(identity_key="acme").id) == ("schedule", slot.task_id)
    assert [task.source for task in beat.advance_to(at("11:01"))] == ["once"]


def test_a_failed_fire_does_not_count_for_unique_for(beat, tasks):
    beat.inline = True
    actor = tasks.add("sync", lambda: 1 / 0, base=Actor, unique_for=3600)
    actor.apply_async(identity_key="acme")
    beat.tick()
    assert not actor.apply_async(identity_key="acme").was_existing


def test_a_window_longer_than_history_still_holds(beat, tasks):
    beat.inline = True
    actor = tasks.add("sync", base=Actor, unique_for=timedelta(days=30))
    actor.apply_async(identity_key="acme")
    beat.advance(days=20)
    assert actor.apply_async(identity_key="acme").was_existing


def test_members_of_a_canvas_are_not_new_calls(beat, tasks):
    actor = tasks.add("none", base=Actor, max_pending=0)
    chain(actor.si(), actor.si()).delay()
    assert list(list_fires()) == []


def test_run_now_obeys_overlap_unless_forced_and_leaves_the_next_slot(beat):
    handle = create_schedule("note", "@daily", overlap="skip", options={"queue": "q"})
    first = handle.run_now(idempotency_key="click")
    assert handle.run_now(idempotency_key="click").id == first.id
    with pytest.raises(OverlapRefused, match="force"):
        handle.run_now()
    handle.run_now(force=True)
    assert [(task.source, task.options) for task in beat.tick()] == [("manual", {"queue": "q"})] * 2
    assert handle.refresh().next_slot == at("00:00", day=2)


def test_admission_costs_statements_by_the_batch(app, beat, tasks):
    actor = tasks.add("capped", base=Actor, max_pending=999, unique_for=60)
    counts = []
    for size in (6, 60, 200):
        for n in range(size):
            options = {"name": f"{len(counts)}-{n}", "identity_key": str(n), "overlap": "skip"}
            create_schedule(actor, 1, max_runs=1, **options)
        beat.tick()
        beat.clock.advance(1)
        with statements(app) as seen:
            assert len(beat.tick()) == size
        counts.append(len(seen))
    assert counts[1] == counts[2]


def test_an_actor_keeps_the_apps_task_class(app):
    class InContext(Task):
        def __call__(self, *args):
            return ("in context", self.run(*args))

    app.Task = InContext

    @app.task(base=Actor, shared=False)
    def double(n):
        return 2 * n

    assert double(2) == ("in context", 4)
    assert double.delay(2).was_existing is False  # With no rule, it needs no store.


@on_sqlite
def test_a_subclasss_override_runs_once_for_a_call(app, tasks, migrated_url):
    class Tenanted(Actor):
        def apply_async(self, args=None, kwargs=None, **options):
            return super().apply_async(("acme", *args), kwargs, **options)

    app.conf.taskq_url = migrated_url
    result = tasks.add("t", base=Tenanted, singleton=True).delay(1)
    with app.connection() as connection, connection.SimpleQueue("celery") as queue:
        message = queue.get(block=False)
    assert (message.headers["id"], message.payload[0]) == (result.id, ["acme", 1])
    assert [fire.state for fire in list_fires()] == ["sent"]


def test_rules_that_cannot_hold_are_refused(app, tasks):
    solo = tasks.add("solo", base=Actor, singleton=True)
    for call, words in (
        (solo.delay, "singleton on task 'solo' needs workers.*taskq_url"),
        (lambda: schedule_once(solo, run_at=START), "taskq_url"),
        (lambda: tasks.add("a", base=Actor).apply_async(identity_key="k"), "identity_key needs"),
        (lambda: create_schedule("note", 60, overlap="skip"), "overlap='skip' needs"),
        (lambda: set_limit("note", 1), "A cap needs"),
        (lambda: create_schedule(tasks.add("b", singleton=True), 60), "only an Actor"),
        (tasks.add("c", base=Actor, max_pending=-1).delay, "max_pending is -1"),
    ):
        with pytest.raises(ConfigurationError, match=words):
            call()


@on_servers
def test_a_callers_old_snapshot_lets_no_second_fire_through(beat, tasks, migrated_url):
    handle = create_schedule("note", "@daily", overlap="skip")
    engine = create_engine(parse_url(migrated_url), isolation_level="REPEATABLE READ")
    with engine.connect() as connection:
        assert handle.history(connection=connection) == []
        handle.run_now()
        with pytest.raises(OverlapRefused):
            handle.run_now(connection=connection)
    engine.dispose()


@on_sqlite
def test_a_process_that_has_not_imported_the_task_obeys_its_rules(
    app, migrated_url, tmp_path, monkeypatch
):
    (tmp_path / "late_tasks.py").write_text(
        "from celery import current_app\n"
        "from celery_taskq_beat import Actor\n"
        "@current_app.task(name='late', base=Actor, singleton=True, shared=False)\n"
        "def late(): ...\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    app.conf.update(taskq_url=migrated_url, imports=["late_tasks"])
    other = Celery("other", set_as_current=False, changes={"taskq_url": migrated_url})
    create_schedule(other.signature("late"), "@daily", app=other)
    get_schedule("late").run_now()
    with pytest.raises(SingletonCollision):
        get_schedule("late").run_now()
