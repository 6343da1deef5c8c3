"""Each task body runs once, by its own record, whatever befalls beats and whoever races them."""

import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import product

import pytest

from celery_taskq_beat import (
    CronScheduleSpec,
    OneOff,
    StoreUnavailable,
    cancel_scheduled,
    create_schedule,
    create_schedules,
    list_fires,
    list_scheduled,
    list_schedules,
    schedule_many,
    schedule_once,
)
from celery_taskq_beat.model import SEND_LEASE
from tests.support.databases import migrate, plain_engine
from tests.support.deployment import Deployment
from tests.support.marks import on_redis, on_servers
from tests.support.project import BEAT_READY
from tests.support.waiting import wait_until

pytestmark = [on_redis, pytest.mark.timeout(600)]

# At each point of its work, a beat dies if DIES_AT says so, and waits while a file says so.
SOURCE = """
import os, signal, sys, time
from celery.signals import before_task_publish
from sqlalchemy import Engine, event

batch = []

def reach(point):
    if os.environ.get("DIES_AT") in (point, *(f"{point} {source}" for source in batch)):
        os.kill(os.getpid(), signal.SIGKILL)
    if "beat" in sys.argv:
        pause.run(point)

@app.task(name="pause")
def pause(point="between the copies"):
    if os.path.exists(f"hold-{point}"):
        record("held", point=point)
        while os.path.exists(f"hold-{point}"):
            time.sleep(0.005)

@event.listens_for(Engine, "before_cursor_execute")
def at_statement(connection, cursor, statement, *_):
    if batch:
        reach("sent")
        batch.clear()
    if statement.startswith(("BEGIN", "START TRANSACTION")):
        reach("planned")
    elif statement.startswith("DELETE") and "taskq_once" in statement:
        reach("locked")

@event.listens_for(Engine, "commit")
def at_commit(connection):
    reach("claiming")

@before_task_publish.connect
def at_message(headers, **_):
    batch.append(headers["taskq_source"])
    if len(batch) == 1:
        reach("claimed")
    elif len(batch) == 20:
        time.sleep(0.1)  # Beat then writes what it has buffered.
    elif len(batch) == 30:
        reach("sending")
"""
POINTS = ("planned", "claiming", "claimed")


@pytest.fixture
def site(project, app, broker, migrated_url):
    return Deployment(project, app, broker, migrated_url, SOURCE)


def test_one_offs_and_slots_run_once_while_beats_are_killed_again_and_again(site, project):
    site.start(workers=2)
    start = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=2)
    seconds = [start + timedelta(seconds=n) for n in range(8)]
    due = {(f"once-{n}", seconds[n % 8]) for n in range(2000)}
    schedule_many(OneOff(site.note, [name], run_at=at) for name, at in due)
    specs = (
        CronScheduleSpec(site.note, 1, name=name, args=[name], start_at=start, max_runs=8)
        for name in map(str, range(50))
    )
    for handle in create_schedules(specs):
        due |= {(handle.name, handle.next_slot + timedelta(seconds=n)) for n in range(8)}

    def live_and_die(point):
        beat = project.beat(wait=False, env={"DIES_AT": point})
        wait_until(lambda: not beat.is_alive or BEAT_READY in beat.log, "beat to start")
        give_up = time.monotonic() + 3  # Other beats may have taken all the work of its kind.
        wait_until(lambda: not beat.is_alive or time.monotonic() > give_up)
        beat.kill()
        return beat.wait()

    points = map(" ".join, product(["sent", "sending", "claimed"], ["once", "schedule"]))
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(live_and_die, [*points, "claiming", "sent"])) == {-signal.SIGKILL}
    site.start(beats=2)
    wait_until(lambda: not any(list_schedules("note", state="enabled")), "the last slots")
    runs = site.runs_when_quiet(timeout=400)

    assert Counter((run.args[0], run.slot) for run in runs) == Counter(due)
    assert [run for run in runs if run.at < run.slot.timestamp()] == []
    fires = list(list_fires())
    assert any(fire.copy > 1 for fire in fires)
    assert {fire.task_id for fire in fires} >= {run.id for run in runs}


@contextmanager
def holding(project, point):
    """Gives a function that waits until a beat is held there, and races it with some calls.

    Beat goes on once the calls have answered, or the first `ahead` of them.
    """
    gate, earlier = project.folder / f"hold-{point}", len(project.runs("held", point=point))

    def race(*calls, ahead=None):
        project.wait_for_runs(earlier + 1, "held", point=point)
        with ThreadPoolExecutor(4) as pool:
            answers = [pool.submit(call) for call in calls]
            # Inside its claim, beat has the locks that the calls wait for.
            wait(answers[:ahead], timeout=0.3 if point in ("locked", "claiming") else 60)
            gate.unlink()
        return [answer.result() for answer in answers]

    gate.touch()
    yield race


def test_a_cancel_or_a_move_races_the_claim_and_learns_who_won(site, project):
    site.start(beats=1, workers=1)
    expected, outcomes = [], {}

    def store(run_at, *keys):
        schedule_many(OneOff(site.note, [key, "old"], run_at=run_at, run_key=key) for key in keys)

    def cancel(key):
        has_won = cancel_scheduled(key, app=site.app)
        expected.extend([(key, "old")] * (not has_won))
        return has_won

    def move(key):
        has_won = schedule_once(site.note, key, "new", run_in=1, run_key=key).replaced
        expected.extend([(key, "new"), *[(key, "old")] * (not has_won)])
        return has_won

    for point in (*POINTS, "locked"):
        site.runs_when_quiet()
        with holding(project, point) as race:
            store(datetime.now(UTC), f"cancel-{point}", f"move-{point}")
            outcomes[point] = race(
                lambda at=point: cancel(f"cancel-{at}"), lambda at=point: move(f"move-{at}")
            )
    assert (outcomes["planned"], outcomes["claimed"]) == ([True, True], [False, False])

    site.start(beats=1)
    with holding(project, "planned") as race:
        store(datetime.now(UTC), *map(str, range(200)))
        race(*(partial((cancel, move)[n % 2], str(n)) for n in range(200)), ahead=10)

    assert Counter(tuple(run.args) for run in site.runs_when_quiet()) == Counter(expected)


def test_a_disable_edit_or_delete_races_a_tick_and_stands(site, project):
    site.start(beats=1, workers=1)
    changes = {
        "disable": lambda handle: handle.disable(),
        "edit": lambda handle: handle.update(args=["new"]),
        "delete": lambda handle: handle.delete(),
    }

    def change(handle):
        changes[handle.name.split()[0]](handle)
        return {fire.task_id for fire in handle.history()}

    for point in POINTS:
        with holding(project, point) as race:
            handles = create_schedules(
                CronScheduleSpec(site.note, 1, name=f"{action} {point}", args=["old"])
                for action in changes
            )
            in_hand = race(*(lambda handle=handle: change(handle) for handle in handles))
        disabled, edited, _ = handles
        wait_until(lambda edited=edited: len(edited.history()) > 2 + len(in_hand[1]), "new slots")  # noqa: B023
        assert [(each.name, each.state, list(each.args)) for each in list_schedules("note")] == [
            (disabled.name, "disabled", ["old"]),
            (edited.name, "enabled", ["new"]),
        ]
        disabled.delete()
        edited.delete()

        runs = site.runs_when_quiet()
        for handle, task_ids in zip(handles, in_hand, strict=True):
            old = [run.id for run in runs if run.name == handle.name and run.args == ["old"]]
            assert sorted(old) == sorted(task_ids)
            assert point == "claiming" or bool(old) == (point == "claimed")
        assert any(run.name == edited.name and run.args == ["new"] for run in runs)


@on_servers  # SQLite has one writer.
def test_a_callers_long_transaction_holds_up_no_other_fire(site, project, migrated_url):
    past = datetime.now(UTC) - timedelta(minutes=1)
    schedule_once(site.note, "unmoved", run_at=past, run_key="moved")
    schedule_once(site.note, "cancelled", run_at=past, run_key="cancelled")
    edited = create_schedule(site.note, 1, name="edited", args=["unedited"])
    create_schedule(site.note, 1, name="other", args=["other slot"], max_runs=2)
    schedule_many(OneOff(site.note, ["other one-off"], run_in=n) for n in (0, 1))

    with plain_engine(migrated_url).begin() as connection:
        schedule_once(site.note, "moved", run_at=past, run_key="moved", connection=connection)
        schedule_once(site.note, "added", run_at=past, connection=connection)
        assert cancel_scheduled("cancelled", connection=connection)
        edited.update(args=["edited"], max_runs=1, connection=connection)
        site.start(beats=2, workers=1)

        others = Counter(run.args[0] for run in project.wait_for_runs(4))
        assert others == {"other slot": 2, "other one-off": 2}

    project.wait_for_runs(7)
    runs = Counter(run.args[0] for run in site.runs_when_quiet())
    assert runs - others == {"moved": 1, "added": 1, "edited": 1}
    assert list(list_scheduled()) == []


def has_sent_a_second_copy():
    with suppress(StoreUnavailable):  # Its connection predates the restart of the server.
        return any(fire.copy > 1 and fire.sent_at for fire in list_fires())


class TestASecondCopyAndADatabaseOutage:
    @pytest.fixture
    def server(self, own_server):
        server = own_server("postgresql")
        migrate(server.url)
        return server

    @pytest.fixture
    def site(self, project, app, broker, server):
        return Deployment(project, app, broker, server.url, SOURCE)

    def test_the_second_copy_arrives_during_the_outage(self, site, project, server):
        schedule_once(site.note, "billed", run_in=0)
        project.beat(wait=False, env={"DIES_AT": "sent"}).wait()
        site.app.send_task("pause")
        site.start(beats=1)
        wait_until(lambda: next(list_fires()).sent_at, "the second copy")
        site.note.delay("last in the queue")

        with holding(project, "between the copies") as race:
            site.start(workers=1)
            race(server.stop)
        project.wait_for_runs(1, args=["last in the queue"])
        server.start()

        assert [run.args[0] for run in site.runs_when_quiet()].count("billed") == 1

    def test_the_first_copy_waits_out_the_outage(self, site, project, server):
        beat, worker = site.start(beats=1, workers=1)
        with holding(project, "claimed") as race:
            schedule_once(site.note, "billed", run_in=0)
            wait_until(lambda: list(list_fires()), "the claim")
            lease_ends = next(list_fires()).created_at + SEND_LEASE
            race(server.stop)
        worker.wait_for_log("Fires wait until the store answers")
        assert project.runs() == []
        beat.wait_for_log("Beat cannot go on").kill()
        project.beat(wait=False)
        site.start(workers=1)
        wait_until(lambda: datetime.now(UTC) > lease_ends, "the first beat's lease to end")

        worker.freeze()  # It is a little slower than beat to notice the store's return.
        server.start()
        wait_until(has_sent_a_second_copy, "the second copy")
        worker.thaw()

        assert [run.args[0] for run in site.runs_when_quiet()].count("billed") == 1
