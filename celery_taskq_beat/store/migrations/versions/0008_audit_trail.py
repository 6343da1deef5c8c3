"""Adds the audit trail."""

import sqlalchemy as sa

from celery_taskq_beat.store.columns import Exact, FireId, Instant, RowId
from celery_taskq_beat.store.migrations.steps import Steps

revision = "0008"
down_revision = "0007"


def upgrade(schema: str | None) -> None:
    steps = Steps(schema)
    steps.table(
        "taskq_changes",
        sa.Column("id", RowId, primary_key=True),
        sa.Column("made_at", Instant, nullable=False),
        sa.Column("who", Exact()),
        sa.Column("via", sa.String(16), nullable=False),
        sa.Column("action", sa.String(24), nullable=False),
        sa.Column("actor", Exact()),
        sa.Column("name", Exact()),
        sa.Column("schedule_id", sa.BigInteger),
        sa.Column("run_key", Exact()),
        sa.Column("fire_id", FireId),
        sa.Column("fields", Exact(None), nullable=False),
        sa.Column("routine", sa.Boolean),
        sqlite_autoincrement=True,
    )
    steps.index("taskq_changes", "made", ["made_at", "id"], "fields <> ''")
    for column in ("via", "action"):
        steps.index("taskq_changes", column, [column, "made_at", "id"])
    for column in ("who", "actor", "name", "schedule_id", "run_key", "fire_id", "routine"):
        steps.index("taskq_changes", column, [column, "made_at", "id"], f"{column} IS NOT NULL")
