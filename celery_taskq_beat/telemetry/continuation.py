"""Has a task carry on the trace of its fire, with no instrumentation of Celery."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from celery_taskq_beat.telemetry import providers


@contextmanager
def continued(headers: Mapping[str, Any]) -> Iterator[None]:
    """Inside, the span that sent the message is the parent of new spans."""
    if providers.tracer_provider() is None:
        yield
        return
    from opentelemetry import context, propagate

    texts = {name: value for name, value in headers.items() if isinstance(value, str)}
    token = context.attach(propagate.extract(texts))
    try:
        yield
    finally:
        context.detach(token)
