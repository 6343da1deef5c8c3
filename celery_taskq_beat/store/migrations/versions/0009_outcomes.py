"""Adds what health needs: tallies of outcomes, `expect_success_within`, and more about beats."""

import sqlalchemy as sa

from celery_taskq_beat.store.columns import Exact, FireId, Instant
from celery_taskq_beat.store.migrations.steps import Steps

revision = "0009"
down_revision = "0008"


def upgrade(schema: str | None) -> None:
    steps = Steps(schema)
    for table, column in (
        ("schedules", sa.Column("expect_success_within", sa.Double)),
        ("schedules", sa.Column("success_check_at", Instant)),
        ("schedules", sa.Column("dropped_for", sa.String(16))),
        ("beats", sa.Column("broker", Exact(None))),
        ("beats", sa.Column("refusals", Exact(None))),
        ("store", sa.Column("counting_began_at", Instant)),
        ("store", sa.Column("counted_until", Instant)),
    ):
        steps.column(f"taskq_{table}", column)
    steps.table(
        "taskq_tallies",
        sa.Column("schedule_id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("last_succeeded_at", Instant),
        sa.Column("failed_in_a_row", sa.Integer, nullable=False),
        sa.Column("suppressed_in_a_row", sa.Integer, nullable=False),
        sa.Column("last_mishap", sa.String(16)),
        sa.Column("overdue_since", Instant),
    )
    steps.table(
        "taskq_counted",
        sa.Column("seen_at", Instant, primary_key=True),
        sa.Column("fire_id", FireId, primary_key=True),
        sa.Column("state", sa.String(16), primary_key=True),
    )
    for table, suffix, indexed in (
        ("schedules", "success_check", "success_check_at"),
        ("schedules", "dropped", "dropped_for"),
        ("tallies", "mishap", "last_mishap"),
        ("tallies", "overdue", "overdue_since"),
    ):
        steps.index(f"taskq_{table}", suffix, [indexed], f"{indexed} IS NOT NULL")
