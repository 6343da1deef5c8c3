"""Adds the instant past which `debounce` may not put off a one-off."""

import sqlalchemy as sa

from celery_taskq_beat.store.columns import Instant
from celery_taskq_beat.store.migrations.steps import Steps

revision = "0013"
down_revision = "0012"


def upgrade(schema: str | None) -> None:
    Steps(schema).column("taskq_once", sa.Column("debounce_deadline", Instant))
