"""`status`, and beat's counting of outcomes, on a large store beside a tiny one."""

import sys

from benchmarks.harness.report import Figure, main, progress
from benchmarks.harness.stage import seconds_of, stage
from benchmarks.pages import SIZES as STORE_SIZES
from benchmarks.pages import TINY, _fill, growth
from celery_taskq_beat.beat.outcomes import OutcomeCounter
from celery_taskq_beat.reports.health import status
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.telemetry.reporter import Reporter
from tests.support.databases import execute

SIZES = STORE_SIZES
ENDS = 10_000

# As beats leave a store in which every schedule expects a success, one in 50 is failing, one in
# 200 is overdue, and one in 100 has missed slots.
IN_USE = (
    """
    UPDATE taskq_schedules SET expect_success_within = 604800,
        success_check_at = now() + interval '1 day',
        dropped_for = CASE WHEN id % 100 = 1 THEN 'missed' END
    """,
    """
    INSERT INTO taskq_skips (actor, name, schedule_id, slot, reason, slots, partial, created_at)
    SELECT actor, name, id, now(), 'missed', 1, false, now()
    FROM taskq_schedules WHERE dropped_for IS NOT NULL
    """,
    "DELETE FROM taskq_tallies",
    """
    INSERT INTO taskq_tallies (schedule_id, last_succeeded_at, failed_in_a_row,
        suppressed_in_a_row, last_mishap, overdue_since)
    SELECT id, now() - interval '1 day', CASE WHEN id % 50 = 2 THEN 1 + id / 50 % 4 ELSE 0 END, 0,
        CASE WHEN id % 50 = 2 THEN 'failed' END, CASE WHEN id % 200 = 2 THEN now() END
    FROM taskq_schedules
    """,
    "UPDATE taskq_store SET counting_began_at = now(), counted_until = now()",
    "VACUUM ANALYZE taskq_schedules, taskq_tallies, taskq_skips",
)
END_NOW = """
UPDATE taskq_fires SET seen_at = clock_timestamp()
WHERE id IN (SELECT id FROM taskq_fires WHERE state = 'succeeded' ORDER BY seen_at LIMIT :ends)
"""


def measure(options):
    with stage(options) as one, stage(options) as other:
        progress("filling the stores")
        tiny = _readings(one, *TINY)
        large = _readings(other, options.schedules, options.one_offs, options.fires)
        yield from growth(tiny, large, options.repeats)
        ends = min(ENDS, options.fires // 2)
        execute(other.url, END_NOW, {"ends": ends})
        seconds = seconds_of(large["counting, when nothing has finished"])
        yield Figure("counting finished fires", ends / seconds, "/s")


def _readings(on, *sizes):
    app = _fill(on, *sizes)
    for statement in IN_USE:
        execute(on.url, statement)
    runtime = Runtime.of(app)
    on.closing(runtime.database)
    counter = OutcomeCounter(runtime, runtime.database, Reporter(runtime, "beat"))
    found = {finding.kind for finding in status(app).findings}
    if not {"success_overdue", "missed", "last_run_failed"} <= found:
        raise RuntimeError(f"The store lacks findings that it was given. It has {sorted(found)}.")

    def count_all():
        while counter.count_a_page():
            pass

    return {"status": lambda: status(app), "counting, when nothing has finished": count_all}


if __name__ == "__main__":
    main(sys.modules[__name__])
