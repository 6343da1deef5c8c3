"""What workers record: on the fire's own row for one task, on member rows for a canvas."""

from typing import Any

from sqlalchemy import Boolean, Column, Dialect, Index, Integer, String, Table, TypeDecorator, false

from celery_taskq_beat.model import FireState
from celery_taskq_beat.store.columns import Exact, FireId, Instant, metadata


class _State(TypeDecorator[FireState]):
    impl = String(16)
    cache_ok = True

    def process_result_value(self, value: str | None, dialect: Dialect) -> FireState | None:
        return FireState(value) if value else None


def _attempt_columns() -> list[Column[Any]]:
    return [
        Column("state", _State, nullable=False),
        # When the state's timeout starts: the claim, the send or its eta, the latest renewal.
        # For a finished run, its end. A running canvas holds its lease ahead, for its next task.
        Column("seen_at", Instant, nullable=False),
        Column("started_at", Instant),
        Column("finished_at", Instant),
        Column("winning_copy", Integer),
        Column("retries", Integer, nullable=False, server_default="0"),
        Column("attempt", String(36)),  # the token of the latest attempt
        Column("worker", Exact()),
        Column("error", Exact(None)),
        # It turned up after it had stopped blocking others, and waits to be admitted anew.
        Column("late", Boolean, nullable=False, server_default=false()),
    ]


def run_columns() -> list[Column[Any]]:
    # How many of a canvas's last tasks have ended; NULL until a member starts.
    return [*_attempt_columns(), Column("ends_reached", Integer)]


members = Table(
    "taskq_members",
    metadata,
    Column("fire_id", FireId, primary_key=True),
    Column("id", FireId, primary_key=True),  # not the task id, which a replacement inherits
    *_attempt_columns(),
    Index("taskq_members_state", "state", "fire_id"),
)

# Only workers of 0.2.0 use it, and they may run on this store during an upgrade.
catching_up = Table(
    "taskq_catching_up",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("seen_at", Instant, nullable=False),
)
