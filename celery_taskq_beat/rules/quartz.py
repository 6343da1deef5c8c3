"""Spots cron expressions written with the seconds first, as Quartz and Spring have them."""

import re

from celery_taskq_beat.errors import InvalidInput, quoted
from celery_taskq_beat.model import Kind
from celery_taskq_beat.rules.cron import parse_cron


def refuse_quartz(expression: str) -> None:
    """For an expression that is not valid here: raises if it is valid with the seconds first."""
    fields = expression.upper().split()
    if len(fields) in (6, 7) and (advice := _advice(fields)):
        year = " There is no year field: use start_at and end_at." if len(fields) == 7 else ""
        raise InvalidInput(
            f"The cron expression {quoted(expression)} has its seconds first, as in Quartz. "
            f"Here they come last, so write {advice}{year}"
        ) from None


def seconds_first_hint(kind: Kind, expression: str) -> str | None:
    """A sentence for an expression that is valid, but was probably meant the other way."""
    fields = expression.split()
    if kind != "cron" or len(fields) != 6 or set(fields) == {"*"}:
        return None
    if fields[5] == "*" and "?" in (fields[2], fields[4]):
        return (
            f"The last field of {quoted(expression)} is read as seconds. "
            f"If you meant years, as in EventBridge, write {quoted(' '.join(fields[:5]), 200)}."
        )
    like_weekdays = re.fullmatch(r"[0-7]([-,][0-7])+", fields[5]) or (
        re.fullmatch(r"[1-7]", fields[5]) and fields[0] == "0" and fields[2] != "*"
    )
    if (fields[5] == "*" or like_weekdays) and (advice := _advice(fields)):
        return (
            f"The last field of {quoted(expression)} is read as seconds. "
            f"If you meant the first, as in Quartz, write {advice}"
        )
    return None


def _advice(fields: list[str]) -> str | None:
    second, *rest = ("*" if field == "?" else field for field in fields[:6])
    weekday = rest[4]
    rest[4] = re.sub(r"^(\d)L$", r"L\1", weekday)
    rewritten = " ".join(rest if second == "0" else [*rest, second])
    try:
        parse_cron(rewritten)
    except InvalidInput:
        return None
    numbered = re.search(r"(?<![#/])\d", weekday)
    caution = " Check the weekday: 1 is Monday here, and Sunday in Quartz." if numbered else ""
    return f"{quoted(rewritten, 200)}.{caution}"
