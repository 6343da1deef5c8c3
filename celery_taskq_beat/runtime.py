"""What one Celery app's calls share: its settings, store and codec."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, TypeVar
from weakref import WeakSet

from celery import Celery, current_task
from celery.result import task_join_will_block

from celery_taskq_beat import compat
from celery_taskq_beat.codec import Codec
from celery_taskq_beat.errors import ConfigurationError, StoreNotReady
from celery_taskq_beat.model import Clock
from celery_taskq_beat.settings import URL_VARIABLE, read_settings
from celery_taskq_beat.store import beats, schema
from celery_taskq_beat.store.engine import borrowed
from celery_taskq_beat.store.engine.database import Database, IdleCloser, masked, parse_url
from celery_taskq_beat.store.engine.dialects import names_a_file
from celery_taskq_beat.store.engine.link import Link

logger = logging.getLogger(__name__)

_UNATTENDED_AFTER = timedelta(minutes=5)
_EVER = timedelta(days=36500)
_ATTRIBUTE = "_taskq_runtime"

Item = TypeVar("Item")


class Runtime:
    """Building one does no I/O. With a `clock`, the app is under a manual beat."""

    def __init__(
        self,
        app: Celery,
        *,
        schedule_filename: str | None = None,
        url: str | None = None,
        clock: Clock | None = None,
    ) -> None:
        self.app = app
        self.settings = read_settings(app)
        self.clock = clock
        self.monotonic = clock.monotonic if clock else time.monotonic
        url = url or self.settings.url
        self.is_shared = url is not None
        default_file = f"{schedule_filename or app.conf.beat_schedule_filename}.sqlite3"
        location = (
            parse_url(url)
            if url
            else parse_url("sqlite:///file").set(database=os.path.abspath(default_file))
        )
        self._made_from = _configuration(app)
        self.idle_publishers: list[Any] = []
        self._is_ready = False
        self._is_unattended = False
        self._ready_engines: WeakSet[Any] = WeakSet()
        is_scratch_file = clock and names_a_file(location)
        self.database = Database(
            location,
            schema=None if is_scratch_file else self.settings.schema,
            engine_options=None if is_scratch_file else self.settings.engine_options,
            clock=clock,
        )
        if not self.database.file and not clock:
            self.database.after_use = partial(_close_when_idle, IdleCloser(self.database.close))
        if self.database.file and self.settings.schema and not clock:
            raise ConfigurationError(
                f"taskq_schema is {self.settings.schema!r}, but SQLite has no schemas. "
                "Remove it, or set taskq_url to a database server."
            )

    @property
    def is_manual(self) -> bool:
        """Whether a test drives time. Its beat then does nothing that depends on real time.

        It publishes and heals on the caller's thread, reads no rows ahead, leaves the waiting for
        factories to `ManualBeat`, and opens no metrics port.
        """
        return self.clock is not None

    @classmethod
    def of(cls, app: Celery | None = None) -> "Runtime":
        """The app's runtime, made anew if its settings have changed."""
        app = app or compat.current_app()
        runtime: Runtime | None = getattr(app, _ATTRIBUTE, None)
        if runtime is None or (not runtime.is_manual and runtime._made_from != _configuration(app)):
            runtime = cls(app).install()
        return runtime

    def install(self) -> "Runtime":
        if replaced := getattr(self.app, _ATTRIBUTE, None):
            replaced.database.close()
        setattr(self.app, _ATTRIBUTE, self)
        return self

    def uninstall(self) -> None:
        setattr(self.app, _ATTRIBUTE, None)
        self.database.close()

    @cached_property
    def codec(self) -> Codec:
        return Codec(self.app, self.settings)

    @contextmanager
    def reading(self, connection: object = None) -> Iterator[Link]:
        """A link on the caller's connection, else on ours with no transaction."""
        with self._linked(connection, self.database.connect) as link:
            yield link

    @contextmanager
    def writing(self, connection: object = None, *, one_statement: bool = False) -> Iterator[Link]:
        """A link inside the caller's transaction, else inside one that commits at the end."""
        own = self.database.connect if one_statement else self.database.transaction
        with self._linked(connection, own) as link:
            if connection is not None and not one_statement:
                borrowed.begin_writing(link)
            if not self.is_shared and connection is None:
                self._require_a_beat(link)
            yield link

    def stream(
        self, connection: object, page_after: Callable[[Link, Item | None], Sequence[Item]]
    ) -> Iterator[Item]:
        """Reads the first page now, so that errors come at the call, and the rest on demand."""

        def read(last: Item | None) -> Sequence[Item]:
            with self.reading(connection) as link:
                return page_after(link, last)

        def items(page: Sequence[Item]) -> Iterator[Item]:
            while page:
                yield from page
                page = read(page[-1])

        return items(read(None))

    def require_shared(self, feature: str) -> None:
        if not self.is_shared:
            raise ConfigurationError(
                f"{feature} needs workers that share the store with beat. "
                "Set taskq_url to a database that all of them reach."
            )

    @contextmanager
    def _linked(self, connection: object, own: Any) -> Iterator[Link]:
        if connection is None:
            if not self._is_ready or (self.database.file and not self.database.file.exists()):
                schema.inspect(self.database).require_ready(str(self.database))
                self._is_ready = True
            with own() as link:
                yield link
            return
        with borrowed.executor_of(connection) as executor:
            link = self.database.borrow(executor)
            if executor.engine not in self._ready_engines:
                where = f"the given connection ({masked(executor.engine.url)})"
                schema.read_state(link).require_ready(where)
                self._ready_engines.add(executor.engine)
            yield link

    def _require_a_beat(self, link: Link) -> None:
        """Refuses a default store that no beat reads: each folder and host has its own file."""
        was_unattended = self._is_unattended
        if beats.used_within(link, _UNATTENDED_AFTER):
            self._is_unattended = False
            return
        if not beats.used_within(link, _EVER):
            raise StoreNotReady(
                f"No beat has ever used the default store at {self.database}, so nothing would "
                "read this. Start beat there, or set taskq_url to the store it uses."
            )
        self._is_unattended = True
        if not was_unattended:
            logger.warning(
                "No beat has used the default store at %s for five minutes. What is stored there "
                "waits until one does. If beat has moved, set taskq_url to the store it uses.",
                self.database,
            )


def _close_when_idle(closer: IdleCloser) -> None:
    """Applies only in workers, which `task_join_will_block` reveals on all but green pools."""
    if current_task or task_join_will_block():
        closer.note_use()


def _configuration(app: Celery) -> tuple[object, ...]:
    """A quick stand-in for the settings, to notice that a program has changed them."""
    changed = [item for item in app.conf.changes.items() if "taskq_" in item[0].lower()]
    return (changed, os.environ.get(URL_VARIABLE))
