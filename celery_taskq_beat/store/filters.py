"""Finding rows by a tag, or by a part of their text."""

from typing import Any

from sqlalchemy import ColumnElement, or_


def has_words(search: str, *columns: ColumnElement[Any]) -> list[ColumnElement[bool]]:
    """Each word of `search` is somewhere in the columns, in any letter case. No index serves it."""
    return [
        or_(
            *(
                column.icontains(spelling, autoescape=True)
                for column in columns
                for spelling in _spellings(word)
            )
        )
        for word in search.split()
    ]


def _spellings(word: str) -> list[str]:
    """SQLite folds only ASCII letters, so the usual spellings of others are tried too."""
    return [word] if word.isascii() else sorted({word, word.lower(), word.upper(), word.title()})
