"""The `taskq_*` settings of a Celery app, checked."""

import logging
import os
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from difflib import get_close_matches
from functools import partial, wraps
from typing import Any, Literal

from celery import Celery
from celery.app import utils as celery_settings

from celery_taskq_beat.errors import ConfigurationError, InvalidInput, nearest
from celery_taskq_beat.model import values
from celery_taskq_beat.model.rows import ScheduleRow

logger = logging.getLogger(__name__)

PREFIX = "taskq_"
URL_VARIABLE = "TASKQ_URL"
FOLLOWED = "django-celery-beat"  # the only scheduler that can be
FOLLOWED_TAG = f"from:{FOLLOWED}"
_SECRET = ("taskq_url", "taskq_engine_options", "taskq_encryption_keys")


def _url(name: str, value: Any) -> str | None:
    if hasattr(value, "render_as_string"):
        return str(value.render_as_string(hide_password=False))
    if not isinstance(value, str):
        raise InvalidInput(f"{name} is a {type(value).__name__}. Give a database URL as text.")
    return value.strip() or None


def _mapping(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise InvalidInput(f"{name} is a {type(value).__name__}. Give a dict.")
    return dict(value)


def _keys(name: str, value: object) -> tuple[str, ...]:
    given = value.decode() if isinstance(value, bytes) else value
    given = given.split(",") if isinstance(given, str) else given
    if not isinstance(given, Iterable):
        raise InvalidInput(f"{name} is a {type(value).__name__}. Give a list of Fernet keys.")
    given = values.items(name, given, 1000)
    return tuple((key.decode() if isinstance(key, bytes) else str(key)).strip() for key in given)


def _function(name: str, value: Any) -> Callable[[], Any]:
    """A dotted path is imported at its first use, when a Django project's apps are ready."""
    if isinstance(value, str):
        path = value.strip()
        return lambda: pkgutil.resolve_name(path)()
    if not callable(value):
        raise InvalidInput(f"{name} is a {type(value).__name__}. Give a function, or its path.")
    function: Callable[[], Any] = value
    return function


def _followed(name: str, value: object) -> str | None:
    if value is False or value == "":
        return None
    return values.choice(name, value, [FOLLOWED.replace("-", "_")]) and FOLLOWED


def _setting(default: Any, read: Callable[[str, Any], Any]) -> Any:
    return field(default_factory=lambda: default, metadata={"read": read}, repr=False)


_positive = partial(values.count, least=1)


@dataclass(frozen=True)
class Settings:
    """Each field is the setting of that name after `taskq_`."""

    url: str | None = _setting(None, _url)
    schema: str | None = _setting(None, values.key)
    engine_options: Mapping[str, Any] = _setting({}, _mapping)
    guard: bool = _setting(True, values.flag)
    auto_migrate: bool = _setting(True, values.flag)
    tick_interval: timedelta = _setting(timedelta(seconds=1), values.period)
    tick_deadline: timedelta = _setting(timedelta(seconds=5), values.period)
    payload_factory_timeout: timedelta = _setting(timedelta(seconds=5), values.period)
    factory_concurrency: int = _setting(8, _positive)
    retry_delay: timedelta = _setting(timedelta(seconds=30), values.period)
    auto_disable_threshold: int = _setting(3, _positive)
    pending_timeout: timedelta = _setting(timedelta(hours=1), values.period)
    history_retention: timedelta = _setting(timedelta(days=7), values.period)
    audit_retention: timedelta = _setting(timedelta(days=400), values.period)
    max_payload_size: int = _setting(1024 * 1024, _positive)
    encryption_keys: tuple[str, ...] = _setting((), _keys)
    context: Callable[[], Any] | None = _setting(None, _function)
    metrics_port: int | None = _setting(None, partial(_positive, most=65535))
    metrics_host: str = _setting("127.0.0.1", values.key)
    follow: str | None = _setting(None, _followed)

    def follows(self, row: ScheduleRow) -> bool:
        """Whether the schedule is edited in django-celery-beat, and not here."""
        return bool(self.follow) and FOLLOWED_TAG in row.tags and row.owner == "operator"


def read_settings(app: Celery) -> Settings:
    readers = {setting.name: setting.metadata["read"] for setting in fields(Settings)}
    found: dict[str, Any] = {}
    outside: list[tuple[str, str]] = []
    for name, spelling, value, ownership in _given(app):
        if ownership == "outside" or (ownership == "shared" and name not in readers):
            outside.append((name, spelling))
            continue
        if name not in readers:
            before = spelling[: len(spelling) - len(name)]
            known = (before + (each.upper() if spelling.isupper() else each) for each in readers)
            raise ConfigurationError(
                f"The setting {spelling!r} is unknown.{nearest(spelling, known) or ' Remove it.'}"
            )
        if value is not None and name not in found:
            try:
                found[name] = readers[name](spelling, value)
            except InvalidInput as error:
                raise ConfigurationError(str(error)) from None
    if not found.get("url"):
        found["url"] = _url(URL_VARIABLE, os.environ.get(URL_VARIABLE, ""))
    for name, spelling in outside:
        meant = get_close_matches(name, readers, n=1, cutoff=0.65)
        if meant and not found.get(meant[0]):
            ours = f"{_namespace(app)}{PREFIX}{meant[0]}".upper()
            logger.warning(
                "The setting %r is ignored. If it is for beat, name it %s.", spelling, ours
            )
    return Settings(**found)


# Whose a key is. An upper-case `TASKQ_X` may be a setting of the project's own, so it is:
# - "outside", and ignored, if the app has a namespace that the key lacks;
# - "shared" otherwise: read if we have a setting of that name, and no error if we do not.
_Ownership = Literal["ours", "shared", "outside"]


def _given(app: Celery) -> Iterable[tuple[str, str, object, _Ownership]]:
    """The name, spelling, value and ownership of each `taskq_*` key, strongest first."""
    namespace = _namespace(app)
    app.conf.get("timezone")  # Celery loads its configuration at the first look-up.
    for source in app.conf.maps:
        keys = [key for key in list(source) if isinstance(key, str) and PREFIX in key.lower()]
        # Celery's old-style names start with CELERY_ and need no namespace.
        for before in (namespace or "celery_", ""):
            for key in keys:
                if key.lower().startswith(before + PREFIX):
                    ownership: _Ownership = "ours"
                    if not before and key.isupper():
                        is_projects = namespace and source is not app.conf.changes
                        ownership = "outside" if is_projects else "shared"
                    yield key[len(before + PREFIX) :].lower(), key, source[key], ownership


def _namespace(app: Celery) -> str:
    return f"{app.namespace.rstrip('_').lower()}_" if app.namespace else ""


def hide_secrets_from_reports() -> None:
    """Masks our secrets in `celery report` and `inspect conf`, which go by a setting's name."""
    stock = celery_settings.filter_hidden_settings

    @wraps(stock)
    def filter_hidden_settings(conf: Mapping[Any, Any]) -> Any:
        secret = [key for key in conf if str(key).lower().endswith(_SECRET)]
        return stock({**conf, **dict.fromkeys(secret, "*" * 8)})

    celery_settings.filter_hidden_settings = filter_hidden_settings
