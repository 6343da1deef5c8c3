"""Beats that are killed, frozen or stopped in the middle of a burst."""

import signal
import time
from datetime import UTC, datetime, timedelta

import pytest

from celery_taskq_beat import CronScheduleSpec, create_schedules, list_fires
from celery_taskq_beat.beat.dispatch import BATCH
from tests.support.inbox import STAMPED, Inbox, assert_one_task_id_a_slot, missing_seconds
from tests.support.marks import on_redis, on_servers
from tests.support.project import BEAT_READY
from tests.support.waiting import wait_until

BURST = 3 * BATCH + 100  # a batch for each of three beats, and some that none has claimed
# Seconds, short of waiting for a lease. A frozen beat may hold its next batch's rows for 3 of them.
ON_TIME = 7

# A beat signals itself, so that the signal always lands in the middle of its work.
SOURCE = """
import itertools, pathlib, signal
from sqlalchemy import Engine, event
from recording import RUNS

app.conf.beat_schedule = {"pulse": {"task": "note", "schedule": "* * * * * *", "catch_up": "all"}}
burst_messages = itertools.count(1)

def spring(variable):
    if name := os.environ.pop(variable, None):
        record("signalled")
        os.kill(os.getpid(), signal.Signals[name])

def let_the_others_claim(count):
    give_up = time.time() + 2.5
    while time.time() < give_up and not (RUNS.exists() and RUNS.read_text().count("\\n") >= count):
        time.sleep(0.01)

@before_task_publish.connect
def while_sending(headers, **_):
    count = headers["taskq_name"] != "pulse" and next(burst_messages)
    if count == 1 and "OTHERS" in os.environ:
        let_the_others_claim(int(os.environ["OTHERS"]))
    if count == 20:
        time.sleep(0.1)  # Beat then writes what it has buffered, so that its batch is half sent.
    if count == 30:
        spring("WHILE_SENDING")

@event.listens_for(Engine, "after_cursor_execute")
def while_claiming(connection, cursor, statement, *_):
    slot = pathlib.Path("slot")
    if "INSERT INTO taskq_fires" in statement and slot.exists():
        if time.time() >= float(slot.read_text()):
            spring("WHILE_CLAIMING")
"""


@pytest.fixture
def inbox(project, broker, migrated_url, app):
    project.write(STAMPED + SOURCE, **broker.settings, taskq_url=migrated_url)
    app.conf.taskq_url = migrated_url
    return Inbox(broker)


@on_redis
def test_one_beat_is_killed_and_one_frozen_while_sending(project, inbox, app):
    killed, frozen, survivor = start_beats(
        project, {"WHILE_SENDING": "SIGKILL"}, {"WHILE_SENDING": "SIGSTOP"}, {"OTHERS": "2"}
    )
    slot = store_burst(project, app)

    struck = project.wait_for_runs(2, "signalled")[-1].at
    assert killed.wait() == -signal.SIGKILL
    burst = assert_the_burst_goes_out(inbox, slot, struck)
    assert {sent.pid for sent in burst if sent.copy == 1} >= {killed.pid, frozen.pid}
    assert {sent.pid for sent in burst if sent.copy > 1} == {survivor.pid}
    assert_it_thaws_and_repeats_nothing(inbox, frozen, survivor)


@on_redis
@on_servers  # SQLite cannot end a transaction.
def test_a_beat_is_frozen_inside_its_claim(project, inbox, app):
    frozen, survivor = start_beats(project, {"WHILE_CLAIMING": "SIGSTOP"}, {"OTHERS": "1"})
    slot = store_burst(project, app)

    [signalled] = project.wait_for_runs(1, "signalled")
    assert_the_burst_goes_out(inbox, slot, signalled.at)
    assert_it_thaws_and_repeats_nothing(inbox, frozen, survivor)


@pytest.mark.parametrize(
    ("store_kind", "broker_kind"),
    [("sqlite", "redis"), ("postgresql", "rabbitmq"), ("mysql", "redis")],
)
def test_an_orderly_stop_in_mid_burst_sends_nothing_twice(project, inbox, app):
    [stopped] = start_beats(project, {"WHILE_SENDING": "SIGTERM"})
    store_burst(project, app)

    assert stopped.wait() == 0
    assert 30 < len(inbox.read(in_burst)) < BURST
    assert list(list_fires(state="unsent")) == []  # or the next beat would send them again
    [successor] = start_beats(project, {})
    inbox.wait_for(BURST, in_burst)
    assert successor.terminate() == 0

    assert len(inbox.read(in_burst)) == BURST
    assert {sent.copy for sent in inbox.read()} == {1}


def start_beats(project, *environments):
    beats = [project.beat(wait=False, env=variables) for variables in environments]
    return [beat.wait_for_log(BEAT_READY) for beat in beats]


def store_burst(project, app):
    """Schedules that all have one slot, in a few seconds."""
    slot = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=7)
    when = f"{slot.minute} {slot.hour} * * * {slot.second}"
    note = app.signature("note")
    create_schedules(CronScheduleSpec(note, when, name=f"burst-{n}") for n in range(BURST))
    (project.folder / "slot.new").write_text(str(slot.timestamp()))
    (project.folder / "slot.new").rename(project.folder / "slot")
    return slot.timestamp()


def in_burst(sent):
    return sent.name != "pulse"


def assert_the_burst_goes_out(inbox, slot, struck):
    burst = inbox.wait_for(BURST, in_burst)
    assert {sent.slot for sent in burst} == {slot}
    assert slot <= min(sent.at for sent in burst)
    assert max(sent.at for sent in burst) < struck + 15
    later = inbox.wait_for(3, lambda sent: sent.slot > struck, name="pulse")
    assert max(sent.at - sent.slot for sent in later) < ON_TIME
    return burst


def assert_it_thaws_and_repeats_nothing(inbox, frozen, survivor):
    assert frozen.is_frozen
    assert survivor.terminate() == 0
    before = {sent.task_id for sent in inbox.read()}
    count = len(inbox.read())
    thawed = time.time()

    frozen.thaw()

    inbox.wait_for(2, lambda sent: sent.slot > thawed, name="pulse")
    wait_until(lambda: not missing_seconds(inbox.read(name="pulse")), "every slot of the pulse")
    assert frozen.terminate() == 0
    assert [sent for sent in inbox.read()[count:] if sent.task_id in before] == []
    assert_one_task_id_a_slot(inbox.read())
