"""Prints sentences, fields, tables and JSON. Text from users never reaches a terminal raw."""

import json
import re
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, is_dataclass
from datetime import date, timedelta
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple

import click
from wcwidth import wcswidth

from celery_taskq_beat.model.values import printable

_GAP = "  "
# With the spaces before it. A command in backticks is one word, so that it can be copied.
_WORD = re.compile("( *)((?:`[^`]+`|[^ ])+)")
_ROWS_MEASURED = 200
_NARROWEST_COLUMN = 8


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


def print_table(
    headings: Sequence[str], rows: Iterable[Row], *, empty: str, fixed: Collection[str] = ()
) -> None:
    """Streams. The first rows set the widths, and only columns that are not `fixed` give way."""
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
    flexible = [index for index, heading in enumerate(headings) if heading not in fixed]
    for _ in range(sum(widths) + len(_GAP) * (len(widths) - 1) - room):
        widest = max(flexible, key=widths.__getitem__)
        widths[widest] = max(widths[widest] - 1, len(headings[widest]))
    starts = [0, *accumulate(width + len(_GAP) for width in widths[:-1])]
    _write(f"{line}\n" for row in chain(first, rows) for line in _lines(row, starts, room))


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


def _lines(row: Row, starts: Sequence[int], room: int) -> Iterator[str]:
    """A long cell pushes the rest of its row down a line, so that names stay whole."""
    line, used = "", 0
    for cell, start in zip(row.cells, starts, strict=True):
        for number, part in enumerate(_wrapped(cell, max(room - start, _NARROWEST_COLUMN))):
            if number or (part and line and used + len(_GAP) > start):
                yield line
                line, used = "", 0
            if part:
                line, used = line + " " * (start - used) + part, start + wcswidth(part)
    yield line
    for note in filter(None, row.notes):
        yield from (f"{_GAP}{line}" for line in _wrapped(note, room - len(_GAP)))


def _wrapped(value: object, width: int) -> list[str]:
    text = printable(value)
    if wcswidth(text) <= width:
        return [text]
    # textwrap miscounts wide characters, and wcwidth's `wrap` is newer than projects' pins.
    lines = [""]
    for spaces, word in _WORD.findall(text):
        if wcswidth(lines[-1] + spaces + word) <= width:
            lines[-1] += spaces + word
            continue
        if lines[-1]:
            lines.append("")
        for character in word:
            if lines[-1] and wcswidth(lines[-1] + character) > width:
                lines.append("")
            lines[-1] += character
    return lines


def _width() -> int:
    return max(40, shutil.get_terminal_size().columns)
