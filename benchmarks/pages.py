"""Each admin page, and `status`, on a large store beside a tiny one."""

import re
import statistics
import sys
from html import unescape
from urllib.parse import urlencode
from zoneinfo import available_timezones

from sqlalchemy import select
from starlette.datastructures import Headers, QueryParams

from benchmarks.harness.report import Figure, main, progress
from benchmarks.harness.rows import clone_rows
from benchmarks.harness.stage import seconds_of, stage
from celery_taskq_beat import CronScheduleSpec, create_schedules, schedule_once
from celery_taskq_beat.admin.filters import link_to
from celery_taskq_beat.admin.site import Site
from celery_taskq_beat.admin.visit import Visit
from celery_taskq_beat.reports.health import status
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import tables
from tests.support.databases import execute

SIZES = {"schedules": 100_000, "one_offs": 1_000_000, "fires": 1_000_000}
TINY = (100, 1500, 1500)  # enough to fill each list's page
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
FIRED_ONE_OFFS = """
UPDATE taskq_fires SET source = 'once', run_key = 'fired-' || id, schedule_id = NULL, name = NULL
WHERE schedule_id % 20 = 7
"""
TALLIES = """
INSERT INTO taskq_tallies (schedule_id, failed_in_a_row, suppressed_in_a_row, last_mishap)
SELECT id, CAST(id % 50 = 1 AS integer), 0, CASE WHEN id % 50 = 1 THEN 'failed' END
FROM taskq_schedules
"""
CHANGES = """
INSERT INTO taskq_changes (made_at, who, via, action, actor, name, schedule_id, fields)
SELECT now() - id * interval '1 min', 'user' || id % 3, 'page', 'updated', actor, name, id,
    '{"jitter": [0,30]}'
FROM taskq_schedules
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
        yield from growth(tiny, large, options.repeats)


def growth(tiny, large, repeats):
    """Each reading's time on the large store over its time on the tiny one."""
    for name in large:
        pairs = [(seconds_of(tiny[name]), seconds_of(large[name])) for _ in range(1 + 5 * repeats)]
        small, big = map(statistics.median, zip(*pairs[1:], strict=True))
        note = f"{small * 1000:.1f} ms, then {big * 1000:.1f} ms"
        yield Figure(name, big / small, "x", at_most=LIMIT, note=note)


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
    newest = select(tables.fires.c.id).order_by(tables.fires.c.id.desc()).limit(1)
    [(newest_fire,)] = execute(on.url, newest)
    early = select(tables.fires.c.id).order_by(tables.fires.c.id).offset(30).limit(1)
    [(early_fire,)] = execute(on.url, early)
    [(last_skip,)] = execute(on.url, "SELECT coalesce(max(id), 0) FROM taskq_skips")

    def after(*place):
        return urlencode({"after": link_to(*place)})

    near_the_end = after(last_id, "job3", last_name, due_at, newest_fire, last_skip)
    targets = {
        "overview, with the coming day": "/",
        "schedules": "/schedules",
        "schedules, near the end": f"/schedules?{near_the_end}",
        "schedules by name": "/schedules?order=name",
        "schedules by name, near the end": f"/schedules?order=name&{near_the_end}",
        "schedules, newest first": "/schedules?order=newest",
        "search for a common word": "/schedules?q=tenant",
        "full search for one name": f"/schedules?q={last_name}",
        "filter by a finding": "/schedules?finding=auto_disabled",
        "filter by actor": "/schedules?actor=job3",
        "filter by tag": "/schedules?tag=plan1",
        "filter by an unused tag": "/schedules?tag=unused",
        **{
            f"filter by state: {state}": f"/schedules?state={state}"
            for state in ("enabled", "failing", "disabled", "finished", "retired")
        },
        "one schedule": f"/schedules/{last_id}",
        "one fire": unescape(re.search('/fires/[^"]+', get("/fires"))[0]),
        "a one-off by its key": "/once?key=key-7",
        "fires": "/fires",
        "fires, near the end": f"/fires?{after(early_fire)}",
        "failed fires, with their errors grouped": "/fires?state=failed&resent=no",
        "fires in an unused state": "/fires?state=lost",
        "fires of an actor": "/fires?actor=job3",
        "fires of a schedule": f"/fires?schedule_id={last_id}",
        "fires of one-offs": "/fires?source=once",
        "fires with an unused tag": "/fires?tag=unused",
        "full search of fires": "/fires?q=nothing",
        "one-offs": "/once",
        "one-offs, near the end": "/once?since=in+29d",
        "one-offs of an unused actor": "/once?actor=unused",
        "one-offs with an unused tag": "/once?tag=unused",
        "full search of one-offs": "/once?q=ey-1499",
        "changes": "/changes",
        "changes by one person": "/changes?who=user1",
    }
    if f">{last_name}<" not in get(targets["full search for one name"]):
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
    for statement in (FIRED_ONE_OFFS, TALLIES, CHANGES, "VACUUM ANALYZE"):
        execute(on.url, statement)
    return app


if __name__ == "__main__":
    main(sys.modules[__name__])
