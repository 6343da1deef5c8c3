"""Suggests a mend for a mistyped word of an expression."""

from collections.abc import Iterable
from difflib import SequenceMatcher

from celery_taskq_beat.errors import nearest


def if_mistyped(word: str, known: Iterable[str]) -> str:
    """Like `nearest`, but only for a slip of a letter or so: `biweekly` does not mean `weekly`."""
    typed = word.strip().lower().lstrip("@")

    def is_close(name: str) -> bool:
        name = name.lower().lstrip("@")
        is_alike = SequenceMatcher(None, typed, name).ratio() >= 0.8
        return abs(len(name) - len(typed)) <= 1 and is_alike

    return nearest(word, filter(is_close, known))
