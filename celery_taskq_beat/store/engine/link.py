"""One connection to the store, ours or a caller's, as the queries see it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from sqlalchemy import ColumnElement, CursorResult, Executable, bindparam, select
from sqlalchemy.exc import StatementError

from celery_taskq_beat.model import Clock
from celery_taskq_beat.store.columns import Instant
from celery_taskq_beat.store.engine.dialects import DIALECTS, Dialect

if TYPE_CHECKING:
    Rows = CursorResult[*tuple[Any, ...]]

Parameters = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None
Statement = TypeVar("Statement", bound=Executable)


class Executor(Protocol):
    """The part of a SQLAlchemy `Connection` that the store uses."""

    @property
    def dialect(self) -> Any: ...

    @property
    def engine(self) -> Any: ...

    def execute(self, statement: Any, parameters: Any, /, *, execution_options: Any) -> "Rows": ...


class Link:
    def __init__(
        self,
        executor: Executor,
        schema: str | None,
        manual_clock: Clock | None,
        statements: dict[Hashable, Any],
    ) -> None:
        self.executor = executor
        self.dialect: Dialect = DIALECTS[executor.dialect.name]
        self.schema = schema
        self._manual_clock = manual_clock
        self._statements = statements
        self._options = {"schema_translate_map": {None: schema}} if schema else {}

    def execute(self, statement: Executable, parameters: Parameters = None) -> "Rows":
        try:
            return self.executor.execute(statement, parameters, execution_options=self._options)
        except StatementError as error:
            error.hide_parameters = True  # They hold users' arguments.
            raise

    def prepared(self, build: Callable[..., Statement], *arguments: Hashable) -> Statement:
        """`build(link, *arguments)`, built once. Building costs more than running."""
        key = (build, self.dialect, arguments)
        if key not in self._statements:
            self._statements[key] = build(self, *arguments)
        return self._statements[key]  # type: ignore[no-any-return]

    def clock(self, offset: timedelta = timedelta()) -> ColumnElement[Any]:
        """The database's time plus a fixed offset, for use inside a statement."""
        manual = self._manual_clock
        if not manual and (on_server := self.dialect.clock(offset)) is not None:
            return on_server
        now = manual.now if manual else _host_time
        moment = bindparam(None, callable_=lambda: now() + offset, type_=Instant)
        return self.dialect.as_instant(moment)

    def now(self) -> datetime:
        now: datetime = self.execute(self.prepared(_now)).scalar_one()
        return now


def _host_time() -> datetime:
    return datetime.now(UTC)


def _now(link: Link) -> Executable:
    return select(link.clock())
