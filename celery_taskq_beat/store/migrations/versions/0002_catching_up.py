"""Lets workers tell each other that they are catching up after an outage."""

import sqlalchemy as sa

from celery_taskq_beat.store.columns import Instant
from celery_taskq_beat.store.migrations.steps import Steps

revision = "0002"
down_revision = "0001"


def upgrade(schema: str | None) -> None:
    Steps(schema).table(
        "taskq_catching_up",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("seen_at", Instant, nullable=False),
    )
