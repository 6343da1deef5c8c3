"""Real beats and workers: traces across the broker, and the Prometheus endpoint."""

import re
import socket
import sys
from contextlib import closing, suppress
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from celery_taskq_beat import ConfigurationError
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.telemetry import providers
from celery_taskq_beat.telemetry.prometheus import Endpoint
from celery_taskq_beat.telemetry.reporter import Reporter
from tests.support.marks import on_redis
from tests.support.waiting import wait_until

MANUAL = Path(__file__).parents[2] / "docs/observability.md"

TRACED = """
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

class Recording(SpanProcessor):
    def on_end(self, span):
        parent = span.parent and span.parent.span_id
        record("span", title=span.name, span=span.context.span_id, parent=parent)

trace.set_tracer_provider(TracerProvider())
trace.get_tracer_provider().add_span_processor(Recording())

@app.task(name="work")
def work(title):
    with trace.get_tracer("proj").start_as_current_span(title):
        pass

app.conf.beat_schedule = {"once": {"task": "work", "schedule": 1, "max_runs": 1, "args": ["fired"]}}
"""
INSTRUMENTED = """
from opentelemetry.instrumentation.celery import CeleryInstrumentor
CeleryInstrumentor().instrument()
"""


@on_redis
@pytest.mark.parametrize(
    ("source", "pool", "between"),
    [(TRACED, "solo", []), (TRACED + INSTRUMENTED, "prefork", ["run/work", "apply_async/work"])],
    ids=["plain", "instrumented"],
)
def test_the_task_continues_the_trace(project, broker, app, source, pool, between):
    project.write(source, **broker.settings)
    project.beat()
    project.worker(pool=pool, concurrency=1)

    def ancestry(title):
        [span] = project.wait_for_runs(1, "span", title=title)
        titles = []
        while span.parent:
            [span] = project.wait_for_runs(1, "span", span=span.parent)
            titles.append(span.title)
        return titles

    assert ancestry("fired") == [*between, "cron fire"]
    app.conf.update(broker.settings)
    app.send_task("work", ["unrelated"])
    assert "cron fire" not in ancestry("unrelated")


def test_beat_leaves_opentelemetry_unloaded_without_a_provider(project):
    project.write(
        """
        import sys
        from celery_taskq_beat import signals

        sys.modules["redis"] = None  # It would import OpenTelemetry by itself.

        @signals.cron_fired.connect
        def note_modules(**_):
            record("loaded", names=list(sys.modules))

        app.conf.beat_schedule = {"often": {"task": "note", "schedule": 0.2}}
        """
    ).beat()
    names = project.wait_for_runs(2, "loaded")[1].names
    assert not [name for name in names if name.startswith(("opentelemetry", "prometheus"))]


def test_the_apis_own_providers_count_as_none(app):
    from opentelemetry import metrics, trace

    assert trace.get_tracer_provider() and metrics.get_meter_provider()
    assert (providers.tracer_provider(), providers.meter_provider()) == (None, None)
    assert Reporter(Runtime(app), "beat").around_send is None


def listening():
    return closing(socket.create_server(("127.0.0.1", 0)))


def test_the_endpoint_serves_what_the_manual_names_beside_the_apps_provider(project):
    with listening() as holder:
        port = holder.getsockname()[1]
    project.write(
        """
        import time
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from celery_taskq_beat import Actor, signals

        reader = InMemoryMetricReader()
        metrics.set_meter_provider(own := MeterProvider([reader]))

        @signals.cron_schedule_auto_disabled.connect
        def note_provider(**_):
            [resource] = reader.get_metrics_data().resource_metrics
            names = [metric.name for scope in resource.scope_metrics for metric in scope.metrics]
            record("own", kept=metrics.get_meter_provider() is own, names=names)

        @app.task(base=Actor, name="capped", max_pending=0)
        def capped():
            pass

        def slow():
            time.sleep(0.8)
            return {}

        often = {"task": "note", "schedule": 0.5}
        app.conf.beat_schedule = {
            "capped": often | {"task": "capped", "expect_success_within": 0.1},
            "broken": often | {"payload_factory": "os.getcwd"},
            **{name: often | {"payload_factory": "proj.slow"} for name in "ab"},
        }
        """,
        taskq_url=f"sqlite:///{project.folder}/store.sqlite3",
        taskq_metrics_port=port,
        taskq_tick_deadline=1,
        taskq_factory_concurrency=1,
        taskq_auto_disable_threshold=1,
    )
    beat = project.beat()
    # A lone beat loses no claims.
    named = set(re.findall(r"taskq_(?:cron|beat|backpressure)_\w+", MANUAL.read_text()))
    named -= {"taskq_cron_lock_contention_total"}
    served = set()

    def scrape():
        text = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False, timeout=30).text
        for family in text_string_to_metric_families(text):
            served.update(sample.name for sample in family.samples)
        return named <= served

    with suppress(TimeoutError):
        wait_until(scrape, interval=0.3)
    assert len(named) > 10 and named - served == set()
    [own, *_] = project.wait_for_runs(1, "own")
    assert own.kept and {"taskq.cron.fire_failures", "taskq.beat.live"} <= set(own.names)
    sockets = psutil.Process(beat.pid).net_connections()
    assert [each.laddr for each in sockets if each.status == "LISTEN"] == [("127.0.0.1", port)]
    assert beat.terminate() == 0


@on_redis
def test_a_real_workers_failure_reaches_status_a_signal_and_the_endpoint(project, broker):
    with listening() as holder:
        port = holder.getsockname()[1]
    project.write(
        """
        from celery_taskq_beat import signals

        @app.task(name="bill")
        def bill():
            raise ValueError("card declined")

        @signals.run_failed.connect
        def tell(error, failed_in_a_row, **_):
            record("told", error=error, in_a_row=failed_in_a_row)

        app.conf.beat_schedule = {"nightly": {"task": "bill", "schedule": 0.5}}
        """,
        taskq_url=f"sqlite:///{project.folder}/store.sqlite3",
        taskq_metrics_port=port,
        **broker.settings,
    )
    project.beat()
    project.worker()
    [told] = project.wait_for_runs(1, "told", in_a_row=3)
    assert "card declined" in told.error
    assert "runs failed or were lost: bill [nightly]" in " ".join(
        project.taskq("status", check=False).stdout.split()
    )
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as client:
        assert client.get("/healthz").status_code == 200
        families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.value]
    named = set(re.findall(r"taskq_(?:runs?|health)_\w+", MANUAL.read_text()))
    assert len(named) == 4 and named <= {sample.name for sample in samples}
    assert "keeps_failing" in {sample.labels.get("kind") for sample in samples}


def test_healthz_fails_once_the_ticks_stop():
    with listening() as holder:
        port = holder.getsockname()[1]
    ages = [61, 59]
    with closing(Endpoint("127.0.0.1", port, ages.pop)):
        url = f"http://127.0.0.1:{port}/healthz"
        assert [httpx.get(url, trust_env=False).status_code for _ in "ab"] == [200, 503]


def test_a_taken_port_stops_beat_with_the_reason(project):
    with listening() as holder:
        port = holder.getsockname()[1]
        beat = project.write(taskq_metrics_port=port).beat(wait=False)
        assert beat.wait() != 0
    assert f"port {port}" in beat.log and "taskq_metrics_port" in beat.log


def test_a_manual_beat_opens_no_port(app, beat):
    with listening() as holder:
        app.conf.taskq_metrics_port = holder.getsockname()[1]
        assert beat.tick() == []


def test_a_missing_extra_is_named(app, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.prometheus", None)
    app.conf.taskq_metrics_port = 9464
    runtime = Runtime(app)
    with pytest.raises(ConfigurationError, match="'otel' extra"):
        Reporter(runtime, "beat").beat_started(lambda link: {})
