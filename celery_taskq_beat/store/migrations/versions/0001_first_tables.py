"""The first tables."""

import sqlalchemy as sa

from celery_taskq_beat.store.columns import Exact, FireId, Instant, Lines, Payload, RowId
from celery_taskq_beat.store.migrations.steps import Steps

revision = "0001"
down_revision = None


def upgrade(schema: str | None) -> None:
    steps = Steps(schema)
    steps.table(
        "taskq_members",
        sa.Column("fire_id", FireId, primary_key=True),
        sa.Column("id", FireId, primary_key=True),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("seen_at", Instant, nullable=False),
        sa.Column("started_at", Instant),
        sa.Column("finished_at", Instant),
        sa.Column("winning_copy", sa.Integer),
        sa.Column("retries", sa.Integer, nullable=False, server_default="0"),
        sa.Column("attempt", sa.String(36)),
        sa.Column("worker", Exact()),
        sa.Column("error", Exact(None)),
        sa.Column("late", sa.Boolean, nullable=False, server_default=sa.false()),
    )
    steps.index("taskq_members", "state", ["state", "fire_id"])
    steps.table(
        "taskq_schedules",
        sa.Column("id", RowId, primary_key=True),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("due_at", Instant),
        sa.Column("next_slot", Instant),
        sa.Column("held", sa.Boolean, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("deferred_at", Instant),
        sa.Column("actor", Exact(), nullable=False),
        sa.Column("name", Exact(), nullable=False),
        sa.Column("kind", sa.String(16), nullable=False),
        sa.Column("expression", Exact(1000), nullable=False),
        sa.Column("timezone", sa.String(64), nullable=False),
        sa.Column("dst_strategy", sa.String(16), nullable=False),
        sa.Column("anchor", Instant),
        sa.Column("start_at", Instant),
        sa.Column("end_at", Instant),
        sa.Column("exclude", Lines),
        sa.Column("catch_up", sa.String(16), nullable=False),
        sa.Column("catch_up_window", sa.Double, nullable=False),
        sa.Column("jitter", sa.Double, nullable=False),
        sa.Column("max_runs", sa.Integer),
        sa.Column("overlap", sa.String(16), nullable=False),
        sa.Column("identity_key", Exact()),
        sa.Column("payload_factory", Exact()),
        sa.Column("payload", Payload, nullable=False),
        sa.Column("tags", Lines),
        sa.Column("description", Exact(None)),
        sa.Column("owner", sa.String(16), nullable=False),
        sa.Column("declaration", sa.String(32)),
        sa.Column("retired", sa.Boolean, nullable=False),
        sa.Column("disabled_by", sa.String(16)),
        sa.Column("disabled_note", Exact(None)),
        sa.Column("consecutive_failures", sa.Integer, nullable=False),
        sa.Column("last_fire_error", Exact(None)),
        sa.Column("last_fired_at", Instant),
        sa.Column("run_count", sa.BigInteger, nullable=False),
        sa.Column("created_at", Instant, nullable=False),
        sa.Column("updated_at", Instant, nullable=False),
        sa.UniqueConstraint("actor", "name", name="taskq_schedules_identity"),
        sqlite_autoincrement=True,
    )
    steps.index("taskq_schedules", "declared", ["declaration"], where="declaration IS NOT NULL")
    steps.index("taskq_schedules", "disabled", ["disabled_by"], where="disabled_by IS NOT NULL")
    steps.index("taskq_schedules", "due", ["due_at", "id"])
    steps.index(
        "taskq_schedules", "failing", ["consecutive_failures"], where="consecutive_failures > 0"
    )
    steps.table(
        "taskq_backfills",
        sa.Column("id", RowId, primary_key=True),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("due_at", Instant),
        sa.Column("next_slot", Instant),
        sa.Column("held", sa.Boolean, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("deferred_at", Instant),
        sa.Column("schedule_id", sa.BigInteger, nullable=False),
        sa.Column("last_slot", Instant, nullable=False),
        sa.Column("despite_disable", sa.Boolean, nullable=False),
        sqlite_autoincrement=True,
    )
    steps.index("taskq_backfills", "due", ["due_at", "id"])
    steps.index("taskq_backfills", "schedule", ["schedule_id"])
    steps.table(
        "taskq_once",
        sa.Column("id", RowId, primary_key=True),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("due_at", Instant),
        sa.Column("run_key", Exact(), nullable=False),
        sa.Column("actor", Exact(), nullable=False),
        sa.Column("run_at", Instant, nullable=False),
        sa.Column("task_id", Exact(), nullable=False),
        sa.Column("idempotency_key", Exact()),
        sa.Column("identity_key", Exact()),
        sa.Column("tags", Lines),
        sa.Column("payload", Payload, nullable=False),
        sa.Column("error", Exact(None)),
        sa.UniqueConstraint("run_key", name="taskq_once_run_key"),
        sqlite_autoincrement=True,
    )
    steps.index("taskq_once", "due", ["due_at", "id"])
    steps.index("taskq_once", "run_at", ["run_at", "id"])
    steps.table(
        "taskq_fires",
        sa.Column("id", FireId, primary_key=True),
        sa.Column("task_id", Exact(), nullable=False),
        sa.Column("actor", Exact(), nullable=False),
        sa.Column("source", sa.String(16), nullable=False),
        sa.Column("slot", Instant, nullable=False),
        sa.Column("due_at", Instant, nullable=False),
        sa.Column("payload", Payload),
        sa.Column("schedule_id", sa.BigInteger),
        sa.Column("name", Exact()),
        sa.Column("run_key", Exact()),
        sa.Column("identity_key", Exact()),
        sa.Column("unique_until", Instant),
        sa.Column("idempotency_key", Exact()),
        sa.Column("tags", Lines),
        sa.Column("copy", sa.Integer, nullable=False),
        sa.Column("sender", Exact()),
        sa.Column("created_at", Instant, nullable=False),
        sa.Column("sent_at", Instant),
        sa.Column("resent_as", FireId),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("seen_at", Instant, nullable=False),
        sa.Column("started_at", Instant),
        sa.Column("finished_at", Instant),
        sa.Column("winning_copy", sa.Integer),
        sa.Column("retries", sa.Integer, nullable=False, server_default="0"),
        sa.Column("attempt", sa.String(36)),
        sa.Column("worker", Exact()),
        sa.Column("error", Exact(None)),
        sa.Column("late", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("ends_reached", sa.Integer),
    )
    steps.index("taskq_fires", "actor", ["actor", "state", "seen_at"])
    steps.index(
        "taskq_fires",
        "identity",
        ["identity_key", "unique_until"],
        where="identity_key IS NOT NULL",
    )
    steps.index(
        "taskq_fires",
        "overlap",
        ["schedule_id", "finished_at"],
        where="schedule_id IS NOT NULL AND finished_at IS NULL",
    )
    steps.index("taskq_fires", "run_key", ["run_key", "id"], where="run_key IS NOT NULL")
    steps.index("taskq_fires", "schedule", ["schedule_id", "id"], where="schedule_id IS NOT NULL")
    steps.index("taskq_fires", "state", ["state", "seen_at"])
    steps.table(
        "taskq_skips",
        sa.Column("id", RowId, primary_key=True),
        sa.Column("actor", Exact(), nullable=False),
        sa.Column("name", Exact()),
        sa.Column("schedule_id", sa.BigInteger),
        sa.Column("run_key", Exact()),
        sa.Column("slot", Instant, nullable=False),
        sa.Column("reason", sa.String(16), nullable=False),
        sa.Column("slots", sa.BigInteger, nullable=False),
        sa.Column("partial", sa.Boolean, nullable=False),
        sa.Column("detail", Exact(None)),
        sa.Column("created_at", Instant, nullable=False),
    )
    steps.index("taskq_skips", "created", ["created_at"])
    steps.index("taskq_skips", "run_key", ["run_key"], where="run_key IS NOT NULL")
    steps.index("taskq_skips", "schedule", ["schedule_id", "id"], where="schedule_id IS NOT NULL")
    steps.table(
        "taskq_keys",
        sa.Column("idempotency_key", Exact(), primary_key=True),
        sa.Column("fire_id", FireId, nullable=False),
        sa.Column("task_id", Exact(), nullable=False),
    )
    steps.table(
        "taskq_actors",
        sa.Column("actor", Exact(), primary_key=True),
        sa.Column("max_pending", sa.Integer),
    )
    steps.table(
        "taskq_beats",
        sa.Column("id", Exact(), primary_key=True),
        sa.Column("fingerprint", sa.String(32), nullable=False),
        sa.Column("started_at", Instant, nullable=False),
        sa.Column("seen_at", Instant, nullable=False),
    )
    steps.table(
        "taskq_fingerprints",
        sa.Column("id", RowId, primary_key=True),
        sa.Column("fingerprint", sa.String(32), nullable=False),
        sa.Column("first_seen_at", Instant, nullable=False),
        sa.UniqueConstraint("fingerprint", name="taskq_fingerprints_fingerprint"),
    )
    steps.table(
        "taskq_store",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("oldest_revision", sa.String(32), nullable=False),
        sa.Column("app", Exact()),
        sa.Column("fingerprint", sa.String(32)),
        sa.Column("vacated_at", Instant),
    )
    steps.set_oldest_revision(revision)
