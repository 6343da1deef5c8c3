"""A broker or a database that is stopped, frozen, or down when beat starts."""

import time
from contextlib import contextmanager
from datetime import timedelta

import pytest

from celery_taskq_beat import get_schedule, schedule_once
from tests.support.brokers import ScratchBroker
from tests.support.databases import migrate
from tests.support.inbox import STAMPED, Inbox, assert_one_task_id_a_slot, missing_seconds
from tests.support.marks import on_postgresql, on_redis, on_servers
from tests.support.waiting import wait_until

OUTAGE = 8  # seconds: longer than any of beat's timeouts
FAULTS = ["stopped", "frozen", "down at start"]
# A factory gives the schedule a way to take strikes.
SOURCE = """
def payload():
    return {}

app.conf.beat_schedule = {
    "pulse": {
        "task": "note", "schedule": "* * * * * *", "catch_up": "all",
        "payload_factory": "proj.payload",
    },
}
"""


@pytest.mark.timeout(400)  # RabbitMQ starts twice, and slowly on a busy machine.
@pytest.mark.parametrize("fault", FAULTS)
@on_postgresql
def test_beat_rides_out_the_broker(project, app, migrated_url, own_server, broker_kind, fault):
    server = own_server(broker_kind, **({"durable": True} if broker_kind == "redis" else {}))

    ride_out(server, fault, project, app, ScratchBroker(server.url), migrated_url)


@pytest.mark.parametrize("fault", FAULTS)
@on_servers
@on_redis
def test_beat_rides_out_the_database(project, app, broker, own_server, store_kind, fault):
    server = own_server(store_kind)
    migrate(server.url)

    ride_out(server, fault, project, app, broker, server.url)


def ride_out(server, fault, project, app, broker, store_url):
    project.write(STAMPED + SOURCE, **broker.settings, taskq_url=store_url)
    app.conf.taskq_url = store_url
    inbox = Inbox(broker)
    if fault != "down at start":
        beat = project.beat()
        inbox.wait_for(1, name="pulse")
    one_off = schedule_once(app.signature("note"), run_in=timedelta(seconds=5), run_key="meanwhile")

    with outage(server, fault):
        if fault == "down at start":
            beat = project.beat(wait=False).wait_for_log("beat: Starting")
        time.sleep(OUTAGE)
        assert beat.is_alive
    back = time.time()

    first = inbox.wait_for(1, lambda sent: sent.at > back)[0]
    assert first.at - back < 2
    assert {sent.task_id for sent in inbox.wait_for(1, name="meanwhile")} == {one_off.task_id}
    inbox.wait_for(1, lambda sent: sent.slot > back, name="pulse")
    wait_until(lambda: not missing_seconds(inbox.read(name="pulse")), "every slot that was owed")
    assert_one_task_id_a_slot(inbox.read())
    pulse = get_schedule("note", "pulse")
    assert (pulse.enabled, pulse.consecutive_failures, pulse.last_fire_error) == (True, 0, None)
    assert "cron fire failed" not in beat.log
    assert beat.terminate() == 0


@contextmanager
def outage(server, fault):
    begin, end = (server.freeze, server.thaw) if fault == "frozen" else (server.stop, server.start)
    begin()
    yield
    end()
