"""Keeps what an `apply_async` override or a scheduler hook made of a fire, for its next copies."""

import sqlalchemy as sa

from celery_taskq_beat.store.columns import Payload
from celery_taskq_beat.store.migrations.steps import Steps

revision = "0005"
down_revision = "0004"


def upgrade(schema: str | None) -> None:
    Steps(schema).column("taskq_fires", sa.Column("first_send", Payload))
