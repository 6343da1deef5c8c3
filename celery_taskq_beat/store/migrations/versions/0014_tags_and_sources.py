"""Indexes rows by their tags, as `store.filters` describes, and fires by their source."""

import sqlalchemy as sa
from alembic import op

from celery_taskq_beat.store.columns import Exact
from celery_taskq_beat.store.migrations.steps import Steps

revision = "0014"
down_revision = "0013"

_ORDERS = {"taskq_schedules": ["id"], "taskq_once": ["run_at", "id"], "taskq_fires": ["id"]}


def upgrade(schema: str | None) -> None:
    steps, database = Steps(schema), op.get_context().dialect.name
    steps.index("taskq_fires", "source", ["source", "id"], "source <> 'schedule'")
    for table, order in _ORDERS.items():
        for place in (1, 2, 3):
            name, tag = f"tag{place}", _tag_at(database, place)
            if database == "postgresql":  # A generated column would rewrite the table.
                steps.index(table, name, [sa.text(f"({tag})"), *order], f"{tag} IS NOT NULL")
            else:
                value = sa.Computed(f"CASE WHEN tags IS NOT NULL THEN {tag} END", persisted=False)
                steps.column(table, sa.Column(name, Exact(), value))
                steps.index(table, name, [name, *order], f"{name} IS NOT NULL")


def _tag_at(database: str, place: int) -> str:
    tag = f"NULLIF({_line(database, place)}, '')"
    if place < 3:
        return tag
    return f"CASE WHEN {_line(database, 4)} <> '' THEN '' ELSE {tag} END"


def _line(database: str, place: int) -> str:
    """The tag at this place, or '' if there are fewer. `tags` starts and ends with a line end."""
    if database == "postgresql":
        return f"split_part(tags, chr(10), {place + 1})"
    if database != "sqlite":
        end = "CHAR(10 USING utf8mb4)"
        return f"SUBSTRING_INDEX(SUBSTRING_INDEX(tags, {end}, {place + 1}), {end}, -1)"
    earlier = "".join(f" + length(tag{number})" for number in range(1, min(place, 3)))
    rest = f"substr(tags, {min(place, 3) + 1}{earlier})"
    if place == 4:
        return f"substr({rest}, instr({rest}, char(10)) + 1)"
    return f"substr({rest}, 1, instr({rest}, char(10)) - 1)"
