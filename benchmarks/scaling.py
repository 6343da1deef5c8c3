"""Two beats beside one, also with a broker that is slow to answer, and a far larger burst."""

import sys
from typing import NamedTuple

from benchmarks.harness.report import Figure, main, progress
from benchmarks.harness.rows import schedules_due
from benchmarks.harness.stage import medians, stage
from tests.support.proxy import Proxy

SIZES = {"due": 10_000, "large": 100_000}
SLOW_ANSWER = 0.05  # seconds
COUNT_LOST_CLAIMS = """
from celery_taskq_beat.telemetry.reporter import Reporter

def counting(self, report, emit=Reporter.emit):
    if report.lost_claims:
        record("lost", rows=len(report.lost_claims))
    emit(self, report)

Reporter.emit = counting
"""


class Outcome(NamedTuple):
    seconds: float
    megabytes: float
    lost_share: float  # rows that a beat tried to claim and another had, over those due


def measure(options):
    usual = _burst(options, options.due)
    two = _burst(options, options.due, beats=2)
    yield from _two_beside_one("", usual, two)
    slow = [_burst(options, options.due, beats=beats, delay=SLOW_ANSWER) for beats in (1, 2)]
    yield from _two_beside_one(f", broker {SLOW_ANSWER * 1000:g} ms away", *slow)

    large = _burst(options, options.large, repeats=1)
    growth = (large.seconds / options.large) / (usual.seconds / options.due)
    yield Figure("the large burst", large.seconds, "s")
    yield Figure("  time for a fire, over the usual burst's", growth, "x", at_most=1.25)
    yield Figure("  peak memory", large.megabytes, "MB")
    yield Figure("  over the usual burst's", large.megabytes / usual.megabytes, "x")


def _two_beside_one(where, one, two):
    yield Figure(f"one beat{where}", one.seconds, "s")
    yield Figure(f"two beats{where}", two.seconds, "s")
    yield Figure("  their rate over one's", one.seconds / two.seconds, "x", at_least=1.4)
    yield Figure("  lost claims for 100 fires", two.lost_share * 100, "")


def _burst(options, due, *, beats=1, delay=0, repeats=None):
    progress(f"{due:,} due; beats: {beats}; delay: {delay} s")
    with stage(options) as on:
        store = schedules_due(on.producer(), due)
        way = on.closing(Proxy(on.broker.url, delay=delay)) if delay else on.broker
        on.write(COUNT_LOST_CLAIMS, broker_url=way.url)
        runs = range(repeats or options.repeats)
        sent = medians(on.stored_burst(store, due, beats=beats) for _ in runs)
        lost = sum(line.rows for line in on.project.runs("lost"))
        return Outcome(*sent, lost / len(runs) / due)


if __name__ == "__main__":
    main(sys.modules[__name__])
