"""A schedule as users describe it. Every schedule option is defined here, once."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Self, get_args

from celery_taskq_beat import values
from celery_taskq_beat.errors import InvalidInput, nearest, quoted
from celery_taskq_beat.model import CatchUp, DstStrategy, Kind, Overlap, Owner
from celery_taskq_beat.rules.when import read_exclude, read_timezone, read_when

_RENAMED = {"kwargs": "static_payload", "tz": "timezone", "factory": "payload_factory"}
_NEEDS_STORED_TIMING = ("jitter", "start_at", "end_at", "exclude")


def as_payload(name: str, value: Any) -> dict[str, Any]:
    """Keyword arguments from a mapping or a pydantic model."""
    if hasattr(value, "model_dump") and not isinstance(value, type):
        value = value.model_dump(mode="json")
    if not isinstance(value, Mapping):
        raise InvalidInput(f"{name} is a {type(value).__name__}. Give a dict or a pydantic model.")
    for key in value:
        if not isinstance(key, str):
            raise InvalidInput(f"{name} has a key that is a {type(key).__name__}. Use strings.")
    return dict(value)


def as_arguments(name: str, value: object) -> tuple[Any, ...]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise InvalidInput(f"{name} is a {type(value).__name__}. Give a list or a tuple.")
    return tuple(value)


def _factory_path(name: str, value: Any) -> str:
    if callable(value):
        module, qualname = getattr(value, "__module__", None), getattr(value, "__qualname__", "<")
        is_bound = not isinstance(getattr(value, "__self__", type), type)
        if module in (None, "__main__") or "<" in qualname or is_bound:
            raise InvalidInput(
                f"{name} {qualname if qualname != '<' else type(value).__name__!r} cannot be "
                "imported by beat. Give a top-level function of a module, or its dotted path."
            )
        value = f"{module}.{qualname}"
    path = values.key(name, value).strip()
    parts = path.replace(":", ".", 1).split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise InvalidInput(
            f"{name} {quoted(value)} is no dotted path. Write 'package.module.function'."
        )
    return path


def _option(default: Any, read: Callable[[str, Any], Any], about: str) -> Any:
    return field(default=default, metadata={"read": read, "about": about})


def _one_of(choices: object) -> Callable[[str, Any], str]:
    return partial(values.choice, choices=get_args(choices))


@dataclass(frozen=True, repr=False)
class CronScheduleSpec:
    """A schedule's description, checked and tidied when it is made. Making one does no I/O.

    `cron_expr` is a cron string, seconds or a `timedelta`, Celery's `crontab` or `schedule`, or
    an RRULE string. An option that is `None` takes its default.
    """

    actor: Any
    cron_expr: Any
    _: KW_ONLY
    name: str = _option(
        "", partial(values.text, limit=values.MAX_NAME_LENGTH), "With the actor, the identity."
    )
    args: Sequence[Any] = _option((), as_arguments, "The task's positional arguments.")
    options: Mapping[str, Any] | None = _option(None, as_payload, "Options for apply_async.")
    static_payload: Any = _option(None, as_payload, "The task's keyword arguments.")
    payload_factory: str | Callable[..., Any] | None = _option(
        None, _factory_path, "Dotted path of a function that makes the keyword arguments."
    )
    timezone: Any = _option(None, lambda _, zone: read_timezone(zone), "IANA zone name.")
    dst_strategy: DstStrategy = _option(
        "auto", _one_of(DstStrategy), "Which pass fires when clocks go back."
    )
    catch_up: CatchUp = _option("all", _one_of(CatchUp), "Which missed slots fire.")
    catch_up_window: timedelta | float = _option(
        timedelta(hours=1), values.period, "How far back missed slots fire, and failures retry."
    )
    enabled: bool = _option(True, values.flag, "Whether it fires.")
    owner: Owner | None = _option(None, _one_of(Owner), "Who may change it.")
    identity_key: str | None = _option(None, values.key, "The key that unique_for counts by.")
    overlap: Overlap = _option(
        "allow", _one_of(Overlap), "What a slot does while the previous fire is unfinished."
    )
    jitter: timedelta | float = _option(timedelta(), values.duration, "The longest added delay.")
    start_at: datetime | None = _option(None, values.instant, "No slot is earlier.")
    end_at: datetime | None = _option(None, values.instant, "No slot is later.")
    max_runs: int | None = _option(None, partial(values.count, least=1), "How often it may fire.")
    exclude: Sequence[Any] = _option(
        (), lambda _, given: read_exclude(given), "Local dates and cron expressions to leave out."
    )
    tags: Sequence[str] = _option((), lambda _, given: values.tags(given), "Labels for filters.")
    description: str | None = _option(None, values.text, "A note for people.")
    kind: Kind = field(init=False)
    expression: str = field(init=False)

    def __new__(cls, *_given: Any, **options: Any) -> Self:
        check_option_names(options.keys() - {"actor", "cron_expr"})
        return super().__new__(cls)

    def __post_init__(self) -> None:
        own = vars(self)
        for name, default, read in _READERS:
            if own[name] is not default:
                own[name] = default if own[name] is None else read(name, own[name])
        own["kind"], own["expression"] = read_when(self.cron_expr)
        if self.static_payload is not None and self.payload_factory:
            raise InvalidInput("static_payload and payload_factory are both given. Keep one.")
        if self.start_at and self.end_at and self.end_at < self.start_at:
            raise InvalidInput(
                f"end_at {self.end_at} is before start_at {self.start_at}. Swap them."
            )
        for name in _NEEDS_STORED_TIMING if self.kind == "local" else ():
            if own[name]:
                raise InvalidInput(
                    f"{name} cannot apply to {self.expression}, which decides its own times. "
                    "Remove it, or use a cron string, an interval or an RRULE."
                )

    def __repr__(self) -> str:
        actor = getattr(self.actor, "name", self.actor)
        return f"CronScheduleSpec({actor!r}, {self.expression!r}, name={self.name!r})"


OPTIONS = {option.name: option for option in fields(CronScheduleSpec) if option.metadata}
_READERS = [(name, option.default, option.metadata["read"]) for name, option in OPTIONS.items()]


def check_option_names(given: Iterable[str], also: Iterable[str] = ()) -> None:
    for name in given:
        if name not in OPTIONS:
            hint = nearest(_RENAMED.get(name, str(name)), [*OPTIONS, *also])
            raise InvalidInput(
                f"The schedule option {quoted(name)} is unknown."
                f"{hint or ' Options for apply_async go inside options={...}.'}"
            )
