"""Finds the OpenTelemetry providers that the app has set up, without importing OpenTelemetry."""

import sys
from typing import Any

SCOPE = "celery_taskq_beat"


def tracer_provider() -> Any:
    return _configured("opentelemetry.trace", "get_tracer_provider")


def meter_provider() -> Any:
    return _configured("opentelemetry.metrics", "get_meter_provider")


def _configured(api: str, getter: str) -> Any:
    """An app that has a provider has imported the API, whose own providers record nothing."""
    get = getattr(sys.modules.get(api), getter, None)
    if get is None:
        return None
    provider = get()
    return None if type(provider).__module__.startswith(api) else provider
