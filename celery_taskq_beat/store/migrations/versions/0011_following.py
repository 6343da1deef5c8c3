"""Adds what the store knows of django-celery-beat's rows."""

import sqlalchemy as sa

from celery_taskq_beat.store.columns import Exact, Instant
from celery_taskq_beat.store.migrations.steps import Steps

revision = "0011"
down_revision = "0010"


def upgrade(schema: str | None) -> None:
    steps = Steps(schema)
    steps.table(
        "taskq_source",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("marker", sa.String(64)),
        sa.Column("checked_at", Instant),
        sa.Column("error", Exact(None)),
    )
    steps.table(
        "taskq_source_rows",
        sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("name", Exact(), nullable=False),
        sa.Column("digest", sa.String(32), nullable=False),
        sa.Column("read_at", Instant, nullable=False),
        sa.Column("basis", sa.String(16)),
        sa.Column("schedule_id", sa.BigInteger),
        sa.Column("enabled", sa.Boolean, nullable=False),
        sa.Column("last_run_at", Instant),
        sa.Column("runs_before", sa.BigInteger, nullable=False),
        sa.Column("problem", Exact(None)),
    )
    steps.index("taskq_source_rows", "schedule", ["schedule_id"])
