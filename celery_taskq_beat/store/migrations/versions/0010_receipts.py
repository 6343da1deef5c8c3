"""Lets the admin pages act on each posted form only once."""

import sqlalchemy as sa

from celery_taskq_beat.store.columns import Exact, Instant
from celery_taskq_beat.store.migrations.steps import Steps

revision = "0010"
down_revision = "0009"


def upgrade(schema: str | None) -> None:
    steps = Steps(schema)
    steps.table(
        "taskq_receipts",
        sa.Column("form", sa.String(64), primary_key=True),
        sa.Column("request", sa.String(32), nullable=False),
        sa.Column("subject", sa.String(64), nullable=False),
        sa.Column("who", Exact()),
        sa.Column("made_at", Instant, nullable=False),
        sa.Column("outcome", Exact(None)),
    )
    steps.index("taskq_receipts", "subject", ["subject", "made_at"])
    steps.index("taskq_receipts", "made", ["made_at"])
