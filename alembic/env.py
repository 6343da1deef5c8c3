"""Compares the declared tables with a store. TASKQ_URL names it; the default is a scratch file."""

import os
from contextlib import closing

from alembic import context

from celery_taskq_beat.store import columns, schema, tables
from celery_taskq_beat.store.engine.database import Database, parse_url


def render_item(kind, item, autogenerate):
    if kind == "type" and type(item).__module__ == columns.__name__:
        name = type(item).__name__
        autogenerate.imports.add(f"from {columns.__name__} import {name}")
        return f"Exact({item.length})" if name == "Exact" else name
    return False


def include_name(name, kind, _parents):
    return name.startswith("taskq_") if kind == "table" else tables.is_declared(name)


url = parse_url(os.environ.get("TASKQ_URL") or "sqlite:///scratch.sqlite3")
with closing(Database(url)) as database, database.raw_connection() as connection:
    context.configure(
        connection=connection,
        target_metadata=columns.metadata,
        version_table=schema.VERSION_TABLE,
        render_item=render_item,
        include_name=include_name,
    )
    context.run_migrations(schema=None)
