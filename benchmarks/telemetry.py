"""What telemetry costs a burst: absent, unused, switched on, and with a log line for each fire."""

import statistics
import sys

from benchmarks.harness.report import Figure, main, progress
from benchmarks.harness.rows import schedules_due
from benchmarks.harness.stage import stage

SIZES = {"due": 10_000}

# Two bursts differ by more than 2% by chance, so beat also times its own calls to the reporter.
_TIMED = """
import collections, sys, time
from celery_taskq_beat.beat.tick import Beat
from celery_taskq_beat.telemetry.reporter import Reporter

spent = collections.Counter()

def timed(account, call):
    def run(*arguments):
        started = time.thread_time()
        try:
            return call(*arguments)
        finally:
            spent[account] += time.thread_time() - started
    return run

Reporter.emit = timed("reporter", Reporter.emit)
Reporter.tick_ended = timed("reporter", Reporter.tick_ended)
Reporter.around_send = property(timed("reporter", Reporter.around_send.fget))
tick = timed("tick", Beat.tick_or_raise)

def recorded_tick(beat):
    spent.clear()
    result = tick(beat)
    if result.has_changed:
        record("tick", **spent)
    return result

Beat.tick_or_raise = recorded_tick
"""
_ABSENT = "import sys; sys.modules['opentelemetry'] = None\n"
_UNUSED = "import opentelemetry.metrics, opentelemetry.trace\n"
_METRICS = """
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider, export
metrics.set_meter_provider(MeterProvider([export.InMemoryMetricReader()]))
"""
_SPANS = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
trace.set_tracer_provider(TracerProvider())
"""
_INFO = "logging.getLogger('celery_taskq_beat').setLevel('INFO')\n"

_OFF = {"extra absent": _ABSENT, "no provider": _UNUSED}
_ON = {"INFO logging": _INFO, "metrics": _METRICS, "metrics and spans": _METRICS + _SPANS}


def measure(options):
    """Spans go to no exporter, whose cost would be its own."""
    runs = {name: [] for name in _OFF | _ON}
    with stage(options) as on:
        store = schedules_due(on.producer(), options.due)
        for _ in range(options.repeats):
            for name, source in (_OFF | _ON).items():
                progress(f"telemetry: {name}")
                on.write(source + _TIMED)
                seconds = on.stored_burst(store, options.due).seconds
                ticks = on.project.runs("tick", pid=on.project.processes[-1].pid)
                cpu, reporter = sum(t.tick for t in ticks), sum(t.reporter for t in ticks)
                runs[name].append((seconds, 100 * reporter / cpu))
    median = {name: [*map(statistics.median, zip(*runs[name], strict=True))] for name in runs}
    usual_seconds, _ = median["extra absent"]
    yield Figure("burst, extra absent", usual_seconds, "s")
    for name in _OFF:
        yield Figure(f"telemetry's share of beat's CPU, {name}", median[name][1], "%", at_most=2)
    for name in _ON:
        seconds, _ = median[name]
        yield Figure(f"burst with {name}, over one without", seconds / usual_seconds, "x")


if __name__ == "__main__":
    main(sys.modules[__name__])
