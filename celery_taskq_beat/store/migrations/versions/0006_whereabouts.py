"""Lets beat tell what has become of a sent fire: where it went, and which workers serve there."""

import sqlalchemy as sa

from celery_taskq_beat.store.columns import Exact, Instant, Lines
from celery_taskq_beat.store.migrations.steps import Steps

revision = "0006"
down_revision = "0005"


def upgrade(schema: str | None) -> None:
    steps = Steps(schema)
    steps.column("taskq_fires", sa.Column("route", Exact()))
    steps.column("taskq_fires", sa.Column("receipt", sa.String(48)))
    steps.column("taskq_fires", sa.Column("held_by", sa.String(32)))
    watched = "route IS NOT NULL AND started_at IS NULL"
    steps.index("taskq_fires", "route", ["state", "route", "seen_at", "id"], watched)
    steps.table(
        "taskq_consumers",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("name", Exact(), nullable=False),
        sa.Column("queues", Lines),
        sa.Column("started_at", Instant, nullable=False),
        sa.Column("seen_at", Instant, nullable=False),
        sa.Column("accounted_at", Instant, nullable=False),
        sa.Column("ending", sa.String(16)),
    )
