"""The first tables."""

from alembic import op

from celery_taskq_beat.store.tables import metadata, store

revision = "0001"
down_revision = None


def upgrade(schema: str | None) -> None:
    connection = op.get_bind().execution_options(schema_translate_map={None: schema})
    metadata.create_all(connection)
    connection.execute(store.insert().values(id=1, oldest_revision=revision))
