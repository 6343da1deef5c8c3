"""What the pool runs in place of Celery's tracer. It never touches the store."""

from collections.abc import Callable
from typing import Any

from celery import Task, current_app

from celery_taskq_beat.telemetry.continuation import continued
from celery_taskq_beat.worker import follow_ups


def execute(
    token: str, trace: Callable[..., Any], name: str, task_id: str, headers: Any, *body: Any
) -> list[Any]:
    """What the tracer returned, and then the run's handover if it made one."""
    task: Task = current_app.tasks[name]
    follow_ups.follow(task)
    with follow_ups.watching(token) as handovers, continued(headers):
        return [trace(name, task_id, headers, *body), *handovers[:1]]
