"""Runs the revisions on the connection, or for the URL, that `store.schema` hands over."""

from alembic import context

from celery_taskq_beat.store.schema import VERSION_TABLE

given = context.config.attributes
context.configure(
    connection=given.get("connection"),
    url=given.get("url"),
    literal_binds=context.is_offline_mode(),
    version_table=VERSION_TABLE,
    version_table_schema=given["schema"],
)
with context.begin_transaction():
    context.run_migrations(schema=given["schema"])
