"""Copied into each test project, whose tasks call `record()`."""

import json
import os
import time
from pathlib import Path

from celery import current_task

RUNS = Path(__file__).with_name("runs.jsonl")


def record(event="run", **fields):
    """Appends one line in one write, so that neither a kill nor another writer can tear it."""
    line = {"event": event, "at": time.time(), "pid": os.getpid()}
    if current_task:
        request = current_task.request
        line |= {
            "task": current_task.name,
            "id": request.id,
            "args": request.args,
            "kwargs": request.kwargs,
            "retries": request.retries,
            "headers": request.headers or {},
        }
    with RUNS.open("ab", buffering=0) as file:
        file.write(json.dumps(line | fields, default=str).encode() + b"\n")
