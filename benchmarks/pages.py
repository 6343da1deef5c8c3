"""Each admin page, and `status`, on a large store beside a tiny one."""

import re
import statistics
import sys
from html import unescape
from zoneinfo import available_timezones

from sqlalchemy import select
from starlette.datastructures import Headers, QueryParams

from benchmarks.harness.report import Figure, main, progress
from benchmarks.harness.rows import clone_rows
from benchmarks.harness.stage import seconds_of, stage
from celery_taskq_beat import CronScheduleSpec, create_schedules, schedule_once
from celery_taskq_beat.admin.site import Site
from celery_taskq_beat.admin.visit import Visit
from celery_taskq_beat.reports.health import status
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import tables
from tests.support.databases import execute

SIZES = {"schedules": 100_000, "one_offs": 1_000_000, "fires": 1_000_000}
TINY = (100, 1000, 1000)  # enough to fill a page, with as many fires to a schedule
MOST_TIMINGS = 5000
LIMIT = 3

FIRES = """
INSERT INTO taskq_fires (id, task_id, actor, name, schedule_id, source, state, slot, due_at, copy,
    created_at, sent_at, seen_at, started_at, finished_at, worker, error)
SELECT fire_id, fire_id, actor, name, id, 'schedule', state, at, at, 1,
    at, at, at + interval '2 s', at + interval '50 ms', at + interval '2 s', 'worker@host',
    CASE state WHEN 'failed' THEN 'TimeoutError: no answer' END
FROM (
    SELECT s.id, actor, name, now() - (:each - n + 1) * interval '6 days' / :each AS at,
        lpad(to_hex(n), 8, '0') || '-0000-7000-8000-' || lpad(to_hex(s.id), 12, '0') AS fire_id,
        CASE WHEN (s.id + n) % 50 = 0 THEN 'failed' ELSE 'succeeded' END AS state
    FROM generate_series(1, :each) AS n, taskq_schedules AS s
) AS made
"""
DISABLE = """
UPDATE taskq_schedules SET due_at = NULL, next_slot = NULL, disabled_by = 'auto',
    consecutive_failures = 3, last_fire_error = 'The factory failed.'
WHERE id % :every = 0
"""


def measure(options):
    with stage(options) as one, stage(options) as other:
        progress("filling the stores")
        tiny = readings(one, _fill(one, *TINY))
        large = readings(other, _fill(other, options.schedules, options.one_offs, options.fires))
        for name in large:
            pairs = [
                (seconds_of(tiny[name]), seconds_of(large[name]))
                for _ in range(1 + 5 * options.repeats)
            ]
            small, big = map(statistics.median, zip(*pairs[1:], strict=True))
            note = f"{small * 1000:.1f} ms, then {big * 1000:.1f} ms"
            limit = None if "every schedule" in name else LIMIT
            yield Figure(name, big / small, "x", at_most=limit, note=note)


def readings(on, app):
    on.closing(Runtime.of(app).database)
    site = Site(app, token=None, actions=False, show_arguments=False, hosts=())

    def get(target):
        path, _, query = target.partition("?")
        headers = Headers({"host": "localhost"})
        response = site.respond(Visit("GET", path, path, QueryParams(query), headers, {}, False))
        if response.status_code != 200:
            raise RuntimeError(f"{target} gave {response.status_code}: {response.body.decode()}")
        return response.body.decode()

    c = tables.schedules.c
    late = select(c.id, c.name, c.due_at).where(c.due_at.is_not(None))
    late = late.order_by(c.due_at.desc(), c.id.desc()).offset(30).limit(1)
    [(last_id, last_name, due_at)] = execute(on.url, late)
    targets = {
        "overview, with the coming day": "/",
        "schedules": "/schedules",
        "schedules, near the end": f"/schedules?after={int(due_at.timestamp() * 1e6)}-{last_id}",
        "search for a common word": "/schedules?q=tenant",
        "search for one name": f"/schedules?q={last_name}",
        "search with no match": "/schedules?q=nothing",
        "search of every schedule, on request": "/schedules?q=nothing&all=yes",
        "filter by actor": "/schedules?actor=job3",
        "filter by tag": "/schedules?tag=plan1",
        "filter by an unused tag": "/schedules?tag=unused",
        **{
            f"filter by state: {state}": f"/schedules?state={state}"
            for state in ("enabled", "failing", "disabled", "finished", "retired")
        },
        "one schedule": f"/schedules/{last_id}",
        "one fire": unescape(re.search('/fires/[^"]+', get(f"/schedules/{last_id}"))[0]),
        "a one-off by its key": "/once?key=key-7",
    }
    if f">{last_name}<" not in get(targets["search for one name"]):
        raise RuntimeError(f"The search missed {last_name}.")
    pages = {name: lambda target=target: get(target) for name, target in targets.items()}
    return pages | {"status": lambda: status(app)}


def tenant_specs(app, count):
    zones = sorted(available_timezones() - {"localtime"})
    return [
        CronScheduleSpec(
            app.signature(f"job{n % 4}"),
            f"{n % 60} {'*' if n % 10 == 0 else n // 60 % 24} * * {'1-5' if n % 7 == 0 else '*'}",
            name=f"tenant-{n:04}",
            timezone=zones[n % len(zones)],
            tags=[f"plan{n % 3}"],
        )
        for n in range(count)
    ]


def _fill(on, schedules, one_offs, fires):
    note = on.producer()
    app, timings = note.app, min(schedules, MOST_TIMINGS)
    create_schedules(tenant_specs(app, timings), app=app)
    copies = schedules // timings - 1
    clone_rows(on.url, tables.schedules, copies, id=None, name="name || '-' || n")
    execute(on.url, DISABLE, {"every": max(3, schedules // 2000 + 1)})
    schedule_once(note, run_in=3600, run_key="key")
    spread = f"run_at + n * interval '30 days' / {one_offs}"
    clone_rows(
        on.url,
        tables.once,
        one_offs - 1,
        id=None,
        run_key="'key-' || n",
        run_at=spread,
        due_at=spread,
    )
    execute(on.url, FIRES, {"each": max(1, fires // schedules)})
    execute(on.url, "VACUUM ANALYZE")
    return app


if __name__ == "__main__":
    main(sys.modules[__name__])
