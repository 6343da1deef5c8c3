"""Adds pauses."""

import sqlalchemy as sa

from celery_taskq_beat.store.columns import Exact, Instant, RowId
from celery_taskq_beat.store.migrations.steps import Steps

revision = "0012"
down_revision = "0011"


def upgrade(schema: str | None) -> None:
    Steps(schema).table(
        "taskq_pauses",
        sa.Column("id", RowId, primary_key=True),
        sa.Column("actor", Exact(), nullable=False),
        sa.Column("note", Exact(None)),
        sa.Column("paused_at", Instant, nullable=False),
        sa.Column("until", Instant, nullable=False),
        sa.Column("has_parked", sa.Boolean, nullable=False),
        sa.UniqueConstraint("actor", name="taskq_pauses_actor"),
    )
