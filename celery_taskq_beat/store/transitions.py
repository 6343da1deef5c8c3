"""The one way to change the state of a fire or of a canvas's member."""

from typing import Any

from sqlalchemy import ColumnElement, Table, Update, func, literal_column

from celery_taskq_beat.model import FireState
from celery_taskq_beat.rules.life_cycle import Transition


def move(table: Table, transition: Transition, **changes: Any) -> Update:
    """An update that leaves alone the rows that the transition does not apply to."""
    update = table.update().values(state=constant(transition.target), **changes)
    return update.where(is_in(table, *transition.sources))


def is_in(table: Table, *states: FireState) -> ColumnElement[bool]:
    """Spelled so that no planner prefers the index on state, whose statistics always lag."""
    return func.coalesce(table.c.state, literal_column("''")).in_([*map(constant, states)])


def constant(state: FireState) -> ColumnElement[Any]:
    return literal_column(f"'{state}'")
