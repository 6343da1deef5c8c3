"""What workers record: on the fire's own row for one task, on member rows for a canvas."""

from typing import Any

from sqlalchemy import Boolean, Column, Integer, String, Table, false

from celery_taskq_beat.store.columns import Exact, FireId, Instant, metadata


def run_columns() -> list[Column[Any]]:
    return [
        Column("state", String(16), nullable=False),
        # When the state's timeout started: the claim, the send or its eta, the latest renewal.
        # For a finished run, its end.
        Column("seen_at", Instant, nullable=False),
        Column("started_at", Instant),
        Column("finished_at", Instant),
        Column("winning_copy", Integer),
        Column("retries", Integer, nullable=False, server_default="0"),
        Column("attempt", String(36)),
        Column("worker", Exact()),
        Column("error", Exact(None)),
        # It turned up after the pending timeout, and must be admitted anew.
        Column("late", Boolean, nullable=False, server_default=false()),
    ]


members = Table(
    "taskq_members",
    metadata,
    Column("fire_id", FireId, primary_key=True),
    Column("task_id", Exact(), primary_key=True),
    *run_columns(),
)
