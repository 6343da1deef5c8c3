"""Prints sentences, fields, tables and JSON. Text from users never reaches a terminal raw."""

import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, is_dataclass
from datetime import date, timedelta
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

import click
from wcwidth import wcswidth

from celery_taskq_beat.values import printable

_GAP = "  "
_ROWS_MEASURED = 200
_NARROWEST_COLUMN = 12


class Row(NamedTuple):
    cells: Sequence[object]
    notes: Sequence[object] = ()  # lines under the row, across all columns


def say(text: object = "", *, err: bool = False) -> None:
    """A paragraph. It is wrapped only for a terminal, so that logs keep it on one line."""
    is_terminal = (sys.stderr if err else sys.stdout).isatty()
    click.echo("\n".join(_wrapped(text, _width())) if is_terminal else printable(text), err=err)


def warn(text: object) -> None:
    say(f"Warning: {text}", err=True)


def print_fields(fields: Mapping[str, object]) -> None:
    """Labels and values. A list takes a line for each item, and an empty value is left out."""
    shown = {label: value for label, value in fields.items() if value not in (None, "", [])}
    indent = max(map(len, shown), default=0) + len(_GAP)
    for label, value in shown.items():
        items = value if isinstance(value, list) else [value]
        lines = [line for item in items for line in _wrapped(item, _width() - indent)]
        click.echo(label.ljust(indent) + f"\n{' ' * indent}".join(lines))


def print_bullets(heading: str, items: Iterable[object]) -> None:
    for number, item in enumerate(items):
        if number == 0:
            click.echo(f"\n{heading}")
        click.echo("  - " + "\n    ".join(_wrapped(item, _width() - 4)))


def print_table(headings: Sequence[str], rows: Iterable[Row], *, empty: str) -> None:
    """Streams. The first rows set the widths, and a cell that is too long wraps."""
    rows = iter(rows)
    first = [Row(headings), *islice(rows, _ROWS_MEASURED)]
    if len(first) == 1:
        say(empty)
        return
    room = _width()
    widths = [
        max(wcswidth(printable(cell)) for cell in column)
        for column in zip(*(row.cells for row in first), strict=True)
    ]
    spare = room - len(_GAP) * (len(widths) - 1)
    while sum(widths) > spare and max(widths) > _NARROWEST_COLUMN:
        widths[widths.index(max(widths))] -= 1
    widths[-1] += max(0, spare - sum(widths))
    _write(f"{line}\n" for row in chain(first, rows) for line in _lines(row, widths, room))


def print_json(value: object) -> None:
    """Instants are in ISO 8601 and durations in seconds. An iterator streams, an item a line."""
    if not isinstance(value, Iterator):
        click.echo(json.dumps(value, indent=2, default=_jsonable))
        return
    encode = json.JSONEncoder(default=_jsonable).encode
    items = (f"{',' if number else ''}\n  {encode(item)}" for number, item in enumerate(value))
    _write(chain("[", items, ["\n]\n"]))


def _jsonable(value: Any) -> Any:
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else repr(value)


def _write(pieces: Iterator[str]) -> None:
    while text := "".join(islice(pieces, _ROWS_MEASURED)):
        click.echo(text, nl=False)


def _lines(row: Row, widths: Sequence[int], room: int) -> Iterator[str]:
    columns = [_wrapped(cell, width) for cell, width in zip(row.cells, widths, strict=True)]
    for parts in zip_longest(*columns, fillvalue=""):
        cells = zip(parts, widths, strict=True)
        yield _GAP.join(part + " " * (width - wcswidth(part)) for part, width in cells).rstrip()
    for note in filter(None, row.notes):
        yield from (f"{_GAP}{line}" for line in _wrapped(note, room - len(_GAP)))


def _wrapped(value: object, width: int) -> list[str]:
    text = printable(value)
    cells = wcswidth(text)
    if cells <= width:
        return [text]
    # textwrap counts characters, and some take two cells.
    return textwrap.wrap(text, width // 2 if cells > len(text) else width, break_on_hyphens=False)


def _width() -> int:
    return max(40, shutil.get_terminal_size().columns)
