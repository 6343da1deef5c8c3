"""The message headers that tie a task to its fire."""

from datetime import datetime
from functools import lru_cache
from typing import Any

from celery_taskq_beat.model import NewFire

FIRE = "taskq_fire"
COPY = "taskq_copy"
SLOT = "taskq_slot"
SOURCE = "taskq_source"
NAME = "taskq_name"
RUN_KEY = "taskq_run_key"
SCHEDULE_ID = "cron_schedule_id"
FROM_BEAT = "celery_beat_task"  # Celery's own
POLLER = "celery.chord_unlock"  # Celery's task that waits for a chord's header
PERIODIC_NAME = "periodic_task_name"  # django-celery-results reads it
CONTEXT = "taskq_context"  # only in the store: names the headers of the caller's context

_iso = lru_cache(maxsize=64)(datetime.isoformat)  # A burst shares few slots, all in UTC.


def headers_of(fire: NewFire, copy: int) -> dict[str, Any]:
    headers: dict[str, Any] = {
        FIRE: fire.id,
        COPY: copy,
        SLOT: _iso(fire.slot),
        SOURCE: fire.source,
    }
    if fire.schedule_id is not None:
        headers[SCHEDULE_ID] = fire.schedule_id
        headers[NAME] = fire.name
        headers[FROM_BEAT] = True
        headers[PERIODIC_NAME] = fire.name or fire.actor
    elif fire.run_key is not None:
        headers[RUN_KEY] = fire.run_key
    return headers
