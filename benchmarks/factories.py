"""A burst of schedules with a trivial payload factory, beside one with static payloads."""

import sys

from benchmarks.harness.report import Figure, main, progress
from benchmarks.harness.rows import schedules_due
from benchmarks.harness.stage import medians, stage

SIZES = {"due": 10_000}
FACTORY = "def payload():\n    return {'tenant': 'acme'}"
PAYLOADS = {
    "static": {"static_payload": {"tenant": "acme"}},
    "factory": {"payload_factory": "proj.payload"},
}


def measure(options):
    static, made = (_seconds(options, name) for name in PAYLOADS)
    yield Figure("burst, static payloads", static, "s")
    yield Figure("burst, a factory", made, "s")
    yield Figure("a factory over static", made / static, "x", at_most=2)


def _seconds(options, name):
    progress(f"a burst with {name} payloads")
    with stage(options) as on:
        on.write(FACTORY)
        store = schedules_due(on.producer(), options.due, lambda _: PAYLOADS[name])
        return medians(on.stored_burst(store, options.due) for _ in range(options.repeats)).seconds


if __name__ == "__main__":
    main(sys.modules[__name__])
