"""Serves a beat's metrics to Prometheus."""

from celery_taskq_beat.errors import ConfigurationError


class Endpoint:
    """It has a provider and a registry of its own, so the app's are left as they are."""

    def __init__(self, host: str, port: int) -> None:
        try:
            from opentelemetry.exporter.prometheus import PrometheusMetricReader
            from opentelemetry.sdk.metrics import MeterProvider
            from prometheus_client import CollectorRegistry, start_http_server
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
        reader = PrometheusMetricReader(registry=registry)
        self.provider = MeterProvider([reader], shutdown_on_exit=False)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        self.provider.shutdown()
