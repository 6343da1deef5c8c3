"""Admission's rules across processes: under races, and after a fire has gone astray."""

import time
from collections import Counter, defaultdict
from datetime import timedelta
from itertools import pairwise

import pytest

from celery_taskq_beat import (
    CronScheduleSpec,
    OneOff,
    create_schedule,
    create_schedules,
    get_fire,
    list_fires,
    list_schedules,
    schedule_many,
)
from celery_taskq_beat.model import RUN_LEASE
from celery_taskq_beat.store import tables
from tests.support.databases import execute
from tests.support.deployment import Deployment
from tests.support.marks import on_redis
from tests.support.waiting import wait_until

pytestmark = [on_redis, pytest.mark.timeout(600)]

CAP, CAPPED, KEYS = 3, 10, 15
ACTORS = f"""
import time
from celery_taskq_beat import Actor

@app.task(name="alone", base=Actor, singleton=True)
def alone():
    record("began")
    time.sleep(0.05)
    record("ended")

@app.task(name="unique", base=Actor, unique_for=3600)
def unique(key):
    record()

def idle():
    pass

capped = [
    app.task(name=f"capped-{{n}}", base=Actor, max_pending={CAP})(idle)
    for n in range({CAPPED})
]
"""
# Eight processes, which make each call at the same moment.
PRODUCERS = f"""
import multiprocessing, sys
from contextlib import suppress
from celery_taskq_beat import MaxPendingExceeded, SingletonCollision

def produce(together):
    for n in range({KEYS}):
        together.wait()
        result = unique.apply_async([n], identity_key=f"key-{{n}}")
        record("called", key=n, id=result.id, was_existing=result.was_existing)
        together.wait()
        with suppress(MaxPendingExceeded):
            record("admitted", id=capped[n % {CAPPED}].apply_async(queue=sys.argv[1]).id)
        together.wait()
        with suppress(SingletonCollision):
            record("admitted", id=alone.delay().id)

forks = multiprocessing.get_context("fork")
together = forks.Barrier(8, timeout=120)
producers = [forks.Process(target=produce, args=[together]) for _ in range(8)]
for producer in producers:
    producer.start()
for producer in producers:
    producer.join()
sys.exit(any(producer.exitcode for producer in producers))
"""


def test_two_beats_and_eight_producers_race_on_a_singleton_caps_and_identity_keys(
    project, app, broker, migrated_url
):
    site = Deployment(project, app, broker, migrated_url, ACTORS)
    site.start(beats=2, workers=1, pool="prefork", concurrency=3)
    parked = broker.queue("parked")  # No worker reads it, so what is admitted stays pending.
    producers = project.spawn("producers", "-c", f"from proj import *\n{PRODUCERS}", parked)
    wait_until(lambda: project.runs("called") or not producers.is_alive, "the producers")
    s = app.signature
    schedule_many(
        [OneOff(s("alone"), run_in=n / 10) for n in range(5)]
        + [OneOff(s("unique"), [n], identity_key=f"key-{n}", run_in=n / 10) for n in range(KEYS)]
        + [OneOff(s(f"capped-{n}"), queue=parked, run_in=n / 10) for n in range(CAPPED)]
    )
    schedules = create_schedules(
        [CronScheduleSpec(s("alone"), 1, name=name) for name in "ab"]
        + [CronScheduleSpec(s(f"capped-{n}"), 1, options={"queue": parked}) for n in range(CAPPED)]
    )
    assert producers.wait(300) == 0, producers.log
    wait_until(lambda: all(each.skipped() for each in schedules[2:]), "slots to meet the caps")
    for schedule in list_schedules(s("alone")):
        schedule.disable()
    wait_until(lambda: len(list(list_fires("alone", source="once"))) == 5, "the one-offs' turns")
    for actor in ("alone", "unique"):
        wait_until(lambda of=actor: {fire.state for fire in list_fires(of)} == {"succeeded"})
    wait_until(lambda: not any(list_fires(state="unsent")), "the outbox to empty")

    marks = project.runs(None, task="alone")
    assert [mark.event for mark in marks] == ["began", "ended"] * (len(marks) // 2)
    assert Counter(mark.id for mark in marks) == {fire.task_id: 2 for fire in list_fires("alone")}

    waiting = {message.headers["id"]: message.headers["task"] for message in broker.drain("parked")}
    assert Counter(waiting.values()) == {f"capped-{n}": CAP for n in range(CAPPED)}
    admitted = {call.id for call in project.runs("admitted")}
    assert admitted and admitted <= waiting.keys() | {mark.id for mark in marks}

    told = defaultdict(set)
    for call in project.runs("called"):
        told[call.key].add(call.id)
    ran = sorted((run.args[0], run.id) for run in project.runs(task="unique"))
    assert ran == sorted((key, task_id) for key, ids in told.items() for task_id in ids)
    assert [key for key, _ in ran] == list(range(KEYS))
    firsts = Counter(call.key for call in project.runs("called", was_existing=False))
    assert set(firsts.values()) == {1}


STRAYS = """
import time

@app.task(name="endless")
def endless():
    record()
    time.sleep(600)

@app.task(name="retrying", bind=True)
def retrying(self):
    raise self.retry(countdown=600)
"""


def exclusive(app, task, name, **options):
    return create_schedule(app.signature(task), 1, name=name, overlap="skip", options=options)


def first_fire(schedule, state):
    def found():
        return next((fire for fire in schedule.history()[-1:] if fire.state == state), None)

    return wait_until(found, f"the first fire of {schedule.name!r} to be {state}", timeout=120)


def assert_blocks(schedule):
    """Two more slots come, and are suppressed."""
    fires, skips = len(schedule.history()), len(schedule.skipped(10_000))
    wait_until(lambda: len(schedule.skipped(10_000)) >= skips + 2, "slots to be suppressed")
    assert {skip.reason for skip in schedule.skipped()} == {"overlap"}
    assert len(schedule.history()) == fires


def wait_for_successor(schedule, fire):
    return wait_until(
        lambda: [later for later in schedule.history() if later.slot > fire.slot],
        f"{schedule.name!r} to fire again",
        timeout=120,
    )[-1]


def test_a_killed_worker_and_a_purged_queue_free_their_schedules(
    project, app, broker, migrated_url, store_kind
):
    timeout = timedelta(seconds=8)
    site = Deployment(project, app, broker, migrated_url, STRAYS, taskq_pending_timeout=8)
    _, worker = site.start(beats=1, workers=1)
    orphaned = exclusive(app, "endless", "orphaned")
    purged = exclusive(app, "note", "purged", queue=broker.queue("purged"))
    gone = first_fire(purged, "sent")
    broker.purge("purged")
    [run] = project.wait_for_runs(1)
    assert_blocks(orphaned)

    worker.kill()
    if store_kind != "postgresql":  # One database is enough to sit out the lease in real time.
        fires = tables.fires
        lapsed = fires.update().where(fires.c.task_id == run.id)
        execute(migrated_url, lapsed.values(seen_at=gone.created_at - RUN_LEASE))

    successor = wait_for_successor(orphaned, get_fire(run.id))
    orphan = get_fire(run.id)
    assert orphan.state == "lost" and orphan.finished_at <= successor.created_at
    wait_for_successor(purged, gone)
    for later, earlier in pairwise(purged.history()):
        assert later.created_at >= earlier.created_at + timeout


def test_a_revoked_or_expired_message_frees_its_schedule_and_a_retrying_task_does_not(
    project, app, broker, migrated_url
):
    site = Deployment(project, app, broker, migrated_url, STRAYS)
    site.start(beats=1, workers=1)
    unread = broker.queue("unread")
    revoked = exclusive(app, "note", "revoked", queue=unread)
    expired = exclusive(app, "note", "expired", queue=unread, expires=1)
    retrying = exclusive(app, "retrying", "retrying")
    to_revoke, to_expire = first_fire(revoked, "sent"), first_fire(expired, "sent")
    first_fire(retrying, "retrying")
    assert_blocks(revoked)
    time.sleep(max(0, to_expire.sent_at.timestamp() + 1 - time.time()))

    assert app.control.revoke(to_revoke.task_id, reply=True, limit=1, timeout=60)
    app.control.add_consumer(unread)

    wait_for_successor(revoked, to_revoke)
    wait_for_successor(expired, to_expire)
    assert [get_fire(fire.id).state for fire in (to_revoke, to_expire)] == ["revoked", "expired"]
    assert not {to_revoke.task_id, to_expire.task_id} & {run.id for run in project.runs()}
    assert_blocks(retrying)
    assert [fire.state for fire in retrying.history()] == ["retrying"]
