"""Finds an actor's one-offs without reading all the others."""

from celery_taskq_beat.store.migrations.steps import Steps

revision = "0003"
down_revision = "0002"


def upgrade(schema: str | None) -> None:
    Steps(schema).index("taskq_once", "actor", ["actor", "run_at", "id"])
