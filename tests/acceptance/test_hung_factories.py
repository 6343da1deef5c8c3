"""A real beat whose payload factories never return."""

import time
from datetime import timedelta
from itertools import pairwise

import pytest

from celery_taskq_beat import (
    CronScheduleSpec,
    create_schedules,
    list_schedules,
)
from tests.support.deployment import Deployment
from tests.support.marks import on_redis
from tests.support.waiting import wait_until

pytestmark = [on_redis, pytest.mark.timeout(600)]

FACTORIES = """
import threading

def hang():
    threading.Event().wait()

def answer():
    return {"made": True}
"""


def test_fifty_hung_factories_harm_no_other_schedule_and_beat_still_exits(
    project, app, broker, migrated_url
):
    site = Deployment(
        project, app, broker, migrated_url, FACTORIES, taskq_payload_factory_timeout=1
    )
    [beat] = site.start(beats=1)
    names = [*(f"hang-{n}" for n in range(50)), *(f"answer-{n}" for n in range(5))]
    *_, static = handles = create_schedules(
        [
            CronScheduleSpec(site.note, 1, name=name, payload_factory=f"proj.{name.split('-')[0]}")
            for name in names
        ]
        + [CronScheduleSpec(site.note, 1, name="static")]
    )
    hung, healthy = handles[:50], handles[50:55]
    wait_until(lambda: len(list(list_schedules(state="disabled"))) >= 50, timeout=300, interval=0.3)
    wait_until(lambda: all(each.history() for each in healthy), "the healthy ones to fire")

    asked = time.monotonic()
    assert beat.terminate() == 0
    assert time.monotonic() - asked < 10  # A hung thread would hold it for ever.

    for each in hung:
        assert each.refresh().disabled_by == "auto"
        assert "proj.hang" in each.last_fire_error
    assert [each.refresh().consecutive_failures for each in healthy] == [0] * 5
    assert {fire.state for each in healthy for fire in each.history()} == {"sent"}
    assert not any("answer-" in line for line in beat.log.splitlines() if "fire failed" in line)
    fires = static.history(None)
    assert {later.slot - earlier.slot for later, earlier in pairwise(fires)} == {
        timedelta(seconds=1)
    }
    # Waiting for a round of factories would take 4.5 s, and for most slots.
    lateness = sorted((fire.sent_at - fire.slot).total_seconds() for fire in fires)
    assert lateness[len(lateness) // 2] < 0.5 and lateness[-1] < 4
