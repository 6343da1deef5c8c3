"""The audit trail: a page of each filter on a large trail beside a tiny one, and pruning it."""

import statistics
import sys
from datetime import UTC, datetime, timedelta

from benchmarks.harness.report import Figure, main, progress
from benchmarks.harness.stage import seconds_of, stage
from celery_taskq_beat import list_changes
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import changes
from tests.support.databases import execute

SIZES = {"changes": 1_000_000}
TINY = 1000
PAGE = 50
LIMIT = 3

# The oldest tenth is an import. A plan that reads back from the newest would find it last.
FILL = """
INSERT INTO taskq_changes (made_at, who, via, action, actor, name, schedule_id, run_key, fields)
SELECT now() - (:rows - n) * interval '360 days' / :rows,
    CASE WHEN is_old THEN 'ana' ELSE 'user' || n % 9 END,
    CASE WHEN is_old THEN 'import' ELSE 'page' END,
    CASE WHEN is_old THEN 'created' ELSE 'updated' END,
    CASE WHEN is_old THEN 'old' ELSE 'job' || n % 4 END,
    'tenant-' || n % (:rows / 10), n % (:rows / 10), CASE WHEN n % 7 = 0 THEN 'key-' || n END,
    '{"expression": ["0 9 * * *","0 10 * * *"]}'
FROM generate_series(1, CAST(:rows AS integer)) AS n, LATERAL (SELECT n <= :rows / 10) AS t(is_old)
"""


def measure(options):
    with stage(options) as one, stage(options) as other:
        progress(f"a trail of {options.changes:,} changes")
        rows = max(options.changes, TINY)
        tiny, large = _fill(one, TINY), _fill(other, rows)
        for name in _filters(rows):
            pairs = [
                (
                    _page_seconds(tiny, _filters(TINY)[name]),
                    _page_seconds(large, _filters(rows)[name]),
                )
                for _ in range(1 + 5 * options.repeats)
            ]
            small, big = map(statistics.median, zip(*pairs[1:], strict=True))
            note = f"{small * 1000:.1f} ms, then {big * 1000:.1f} ms"
            yield Figure(name, big / small, "x", at_most=LIMIT, note=note)
        with Runtime.of(large).writing() as link:
            step = seconds_of(changes.prune, link, datetime.now(UTC))
        yield Figure("one step of pruning", step * 1000, "ms")


def _filters(rows):
    long_ago = datetime.now(UTC) - timedelta(days=300)
    return {
        "the newest": {},
        "a page near the end": {"before": rows // 10},
        "until long ago": {"until": long_ago},
        "one schedule": {"schedule_id": 7},
        "one schedule, by actor and name": {"actor": "job3", "name": "tenant-7"},
        "a cancelled one-off": {"run_key": "key-7", "action": "cancelled"},
        "a common actor, near the end": {"actor": "job3", "before": rows // 2},
        "an actor of long ago": {"actor": "old"},
        "a person of long ago": {"who": "ana"},
        "a way of long ago": {"via": "import"},
        "an action of long ago": {"action": "created"},
        "an action that is unused": {"action": "paused"},
    }


def _page_seconds(app, filters):
    return seconds_of(lambda: list(list_changes(limit=PAGE, app=app, **filters)))


def _fill(on, rows):
    app = on.producer().app
    on.closing(Runtime.of(app).database)
    execute(on.url, FILL, {"rows": rows})
    execute(on.url, "VACUUM ANALYZE taskq_changes")
    return app


if __name__ == "__main__":
    main(sys.modules[__name__])
