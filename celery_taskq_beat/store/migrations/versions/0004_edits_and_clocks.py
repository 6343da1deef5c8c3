"""Keeps a schedule's place through edits and changes of zone rules, and notes a wrong clock."""

import sqlalchemy as sa

from celery_taskq_beat.store.columns import Exact, Instant
from celery_taskq_beat.store.migrations.steps import Steps

revision = "0004"
down_revision = "0003"


def upgrade(schema: str | None) -> None:
    steps = Steps(schema)
    steps.column("taskq_schedules", sa.Column("local_slot", sa.String(40)))
    steps.column("taskq_schedules", sa.Column("carry", Exact(None)))
    steps.column("taskq_store", sa.Column("clock_noticed_at", Instant))
    steps.column("taskq_store", sa.Column("clock_reached", Instant))
