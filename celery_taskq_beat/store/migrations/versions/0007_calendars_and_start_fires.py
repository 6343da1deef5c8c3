"""Adds the options `roll` and `run_at_start`, and what beats note for holiday calendars."""

import sqlalchemy as sa

from celery_taskq_beat.store.migrations.steps import Steps

revision = "0007"
down_revision = "0006"


def upgrade(schema: str | None) -> None:
    steps = Steps(schema)
    for table, column in (
        ("schedules", sa.Column("roll", sa.String(16), nullable=False, server_default="none")),
        (
            "schedules",
            sa.Column("run_at_start", sa.Boolean, nullable=False, server_default=sa.false()),
        ),
        ("backfills", sa.Column("backfill_source", sa.String(16))),
        ("beats", sa.Column("revision", sa.String(32))),
        ("store", sa.Column("holidays_version", sa.String(64))),
    ):
        steps.column(f"taskq_{table}", column)
    steps.index("taskq_schedules", "at_start", ["run_at_start"])
