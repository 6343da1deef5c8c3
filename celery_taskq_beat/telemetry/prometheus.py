"""Serves a beat's metrics to Prometheus, and `/healthz` to liveness probes."""

from collections.abc import Callable, Iterable
from typing import Any

from celery_taskq_beat.errors import ConfigurationError

_TICKS_WITHIN = 60  # seconds


class Endpoint:
    """It has a provider and a registry of its own, so the app's are left as they are."""

    def __init__(self, host: str, port: int, seconds_since_tick: Callable[[], float]) -> None:
        try:
            from opentelemetry.exporter.prometheus import PrometheusMetricReader
            from opentelemetry.sdk.metrics import MeterProvider
            from prometheus_client import CollectorRegistry, make_wsgi_app, start_http_server
        except ImportError as error:
            raise ConfigurationError(
                f"taskq_metrics_port needs OpenTelemetry ({error}). Install the 'otel' extra of "
                "celery-taskq-beat, or remove the setting."
            ) from None
        registry = CollectorRegistry()
        try:
            self._server, _ = start_http_server(port, host, registry)
        except (OSError, UnicodeError) as error:
            raise ConfigurationError(
                f"Metrics cannot be served on {host!r}, port {port}: {error}. Change "
                "taskq_metrics_host or taskq_metrics_port; each beat on a host needs its own port."
            ) from None
        self._seconds_since_tick = seconds_since_tick
        self._metrics = make_wsgi_app(registry)
        self._server.set_app(self._respond)
        reader = PrometheusMetricReader(registry=registry)
        self.provider = MeterProvider([reader], shutdown_on_exit=False)

    def _respond(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if environ["PATH_INFO"].rstrip("/") != "/healthz":
            return self._metrics(environ, start_response)  # type: ignore[no-any-return]
        seconds = self._seconds_since_tick()
        status = "200 OK" if seconds <= _TICKS_WITHIN else "503 Service Unavailable"
        start_response(status, [("Content-Type", "text/plain")])
        return [f"This beat's last tick was {seconds:.0f} s ago.\n".encode()]

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        self.provider.shutdown()
