"""A real beat that sleeps for as long as it can."""

import time

import pytest

from celery_taskq_beat import schedule_once
from celery_taskq_beat.model import HEARTBEAT
from tests.support.deployment import Deployment
from tests.support.marks import on_postgresql, on_redis, without_a_pooler
from tests.support.waiting import wait_until


@on_redis
@on_postgresql
@pytest.mark.each_driver
@without_a_pooler
def test_commits_and_signals_end_its_sleep(project, app, broker, migrated_url):
    site = Deployment(project, app, broker, migrated_url, taskq_tick_interval=60)
    [beat] = site.start(beats=1)
    beat.wait_for_log("Commits wake beat")
    started = time.monotonic()
    for _ in range(6):  # Unwoken, each would take a heartbeat.
        time.sleep(0.1)
        schedule_once(site.note, run_in=0)
        wait_until(broker.drain, "the message")
    assert time.monotonic() - started < 3 * HEARTBEAT.total_seconds()
    assert beat.terminate() == 0
    assert "ERROR" not in beat.log and "Traceback" not in beat.log
