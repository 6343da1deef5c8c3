"""${message}"""

import sqlalchemy as sa
from alembic import op
${imports if imports else ""}

revision = ${repr(up_revision)}
down_revision = ${repr(down_revision)}


def upgrade(schema: str | None) -> None:
    # Only add, pass `schema` to every operation, and use `Steps` where it has the operation.
    ${upgrades if upgrades else "pass"}
