"""A schedule's expression in short English words."""

from celery_taskq_beat.model import Kind


def describe(kind: Kind, expression: str) -> str:
    return f"every {expression} seconds" if kind in ("interval", "relative") else expression
