"""Holiday calendars, such as `holidays:DE-BY`. Only this module uses the `holidays` package."""

import re
import warnings
from functools import cache, lru_cache
from importlib import metadata
from typing import Any, NamedTuple

from celery_taskq_beat.errors import InvalidInput, nearest, quoted
from celery_taskq_beat.timing.series import day_of

PREFIX = "holidays:"
_TYPED = re.compile(r"holidays? ?:(.*)", re.IGNORECASE)
_EXAMPLES = (
    "Give a country ('holidays:US'), one of its parts ('holidays:DE-BY') or a market "
    "('holidays:NYSE')."
)


class Calendar(NamedTuple):
    code: str  # of a country or a market
    part: str | None = None  # a state, a province or the like

    @property
    def name(self) -> str:
        return f"{self.code}-{self.part}" if self.part else self.code


def read_calendar(text: str) -> Calendar | None:
    """The calendar that an item of `exclude` names, or `None` if it is another kind of item."""
    typed = _TYPED.fullmatch(text)
    return _calendar_named(typed[1].strip()) if typed else None


def calendars_in(exclude: tuple[str, ...]) -> list[str]:
    """The names of the calendars among the items. This works without `holidays`."""
    return [item.removeprefix(PREFIX) for item in exclude if item.startswith(PREFIX)]


def package_version() -> str | None:
    """The installed version of `holidays`, found without importing it."""
    try:
        return metadata.version("holidays")
    except metadata.PackageNotFoundError:
        return None


def country_names() -> list[str]:
    """For people to choose from. It is empty without `holidays`."""
    try:
        countries = _package().registry.COUNTRIES
    except InvalidInput:
        return []
    return sorted(name.replace("_", " ").title() for name in countries)


def calendar_hint(text: str) -> str:
    """A sentence for an item that only lacks the prefix, with a leading space, or nothing."""
    try:
        return f" Did you mean '{PREFIX}{_calendar_named(text).name}'?"
    except InvalidInput:
        return ""


@lru_cache(maxsize=4096)
def holidays_in(calendar: Calendar, year: int) -> frozenset[int] | None:
    """The days of a year's holidays, or `None` if the package does not know that year."""
    # Some calendars lack their lunar holidays outside certain years, and say so only by a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = getattr(_package(), calendar.code)(subdiv=calendar.part, years=year)
    is_partial = any("available only" in str(warning.message) for warning in caught)
    if is_partial or not found.start_year <= year <= found.end_year:
        return None
    return frozenset(map(day_of, found))


@lru_cache(maxsize=1024)
def _calendar_named(name: str) -> Calendar:
    codes, words = _codes(), re.findall(r"[^\W_]+", name.casefold())
    known = None
    for length in range(1, len(words) + 1):
        head, part = "".join(words[:length]), "".join(words[length:])
        # `DE-U` is a mistyped part of Germany, and not the code DEU.
        if head not in codes or (length > 1 and len(words[0]) == 2 and len(head) == 3):
            continue
        known = codes[head], part
        if not part or part in _parts(codes[head]):
            return Calendar(codes[head], _parts(codes[head])[part] if part else None)
    unknown = f"The calendar {quoted(PREFIX + name)} is unknown."
    if known is None:
        names = {spelling: PREFIX + code for spelling, code in codes.items()}
        hint = _nearest("".join(words), names)
        if len(words) > 1 and not hint:
            hint = _nearest(words[0], names)
        raise InvalidInput(f"{unknown}{hint} {_EXAMPLES}")
    code, part = known
    if not (parts := _parts(code)):
        raise InvalidInput(f"{unknown} {code} has no parts. {_EXAMPLES}")
    hint = _nearest(part, {spelling: f"{PREFIX}{code}-{each}" for spelling, each in parts.items()})
    raise InvalidInput(f"{unknown}{hint} {code} has: {', '.join(sorted({*parts.values()}))}.")


def _nearest(typed: str, names: dict[str, str]) -> str:
    """Suggests the name that has the closest spelling."""
    hint = nearest(typed[:80], names)
    return next((f" Did you mean {names[each]!r}?" for each in names if repr(each) in hint), "")


@cache
def _codes() -> dict[str, str]:
    """The code for each spelling of a country or market."""
    registry = _package().registry
    codes: dict[str, str] = {}
    for module, names in registry.FINANCIAL.items():
        codes |= {_spelling(name): names[1] for name in (module, names[0])}
        codes |= {_spelling(name): name for name in names if name.isupper()}
    for module, names in registry.COUNTRIES.items():
        codes |= {_spelling(name): names[1] for name in (module, *names)}
    return codes


@cache
def _parts(code: str) -> dict[str, str]:
    calendar = getattr(_package(), code)()
    named = {**calendar.subdivisions_aliases, **{part: part for part in calendar.subdivisions}}
    return {_spelling(name): part for name, part in named.items()}


def _spelling(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _package() -> Any:
    try:
        import holidays.registry
    except ImportError:
        raise InvalidInput(
            "Holiday calendars need the holidays package, which this process lacks. "
            "Run: pip install 'celery-taskq-beat[holidays]'"
        ) from None
    return holidays
