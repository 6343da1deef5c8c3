"""Filters by tag, source and text: what they find, and which indexes serve them."""

import secrets

import pytest
from sqlalchemy import make_url, text

from celery_taskq_beat import (
    CronScheduleSpec,
    OneOff,
    cancel_many,
    create_schedules,
    list_fires,
    list_scheduled,
    list_schedules,
    schedule_many,
)
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import filters, history, one_offs, schema, tables
from celery_taskq_beat.store.reports import overview
from tests.support import services
from tests.support.beats import stored_beat
from tests.support.databases import execute
from tests.support.manual import START, run_sql, statements
from tests.support.marks import on_postgresql, on_sqlite
from tests.support.plans import LARGE, STORED, scans

TAG_SETS = [
    (),
    ("m",),
    ("a", "m"),
    ("a", "b", "m"),
    ("a", "b", "c", "m"),
    ("a", "m", "x", "y"),
    ("a", "b", "m", "x", "y"),
    ("M", "mm", "m%"),
    ("é", "日本", "😀", "😀" * 255),
]


beat = stored_beat(START)


def test_a_tag_is_found_at_every_place_and_in_order(app, beat, monkeypatch):
    task, given = app.signature("remote"), {f"k{n}": tags for n, tags in enumerate(TAG_SETS)}
    create_schedules(CronScheduleSpec(task, "@daily", name=k, tags=given[k]) for k in given)
    for start in (0, 3600):
        schedule_many(
            OneOff(task, run_in=start + n, run_key=k, tags=given[k]) for n, k in enumerate(given)
        )
        beat.advance(60)

    for tag in {"unused", *(tag for tags in TAG_SETS for tag in tags)}:
        expected = [key for key, tags in given.items() if tag in tags]
        assert [entry.run_key for entry in list_scheduled(tag=tag)] == expected
        assert [fire.run_key for fire in list_fires(tag=tag)] == expected[::-1]
        assert [fire.run_key for fire in list_fires(tag=tag, limit=2)] == expected[::-1][:2]
        assert cancel_many(tag=tag, dry_run=True) == len(expected)
        for few in (0, 500):
            monkeypatch.setattr(filters, "FEW", few)
            assert [handle.name for handle in list_schedules(tag=tag)] == expected

    with Runtime.of(app).reading() as link:
        assert one_offs.count(link, one_offs.OneOffFilter(tag="m"), 4) == 4


@pytest.mark.parametrize("state", ["sent", "succeeded"])
def test_search_finds_any_part_in_any_case(app, beat, state):
    task = app.signature("remote")
    keys = ["Order-4711/reminder", "order-147110", "100%_sure", "100 x sure", "Größe-Übersicht"]
    keys += ["счёт.Иванова(1)"]
    create_schedules([CronScheduleSpec(task, 30, name="tenant-4711", max_runs=1)])
    for start in (0, 3600):
        schedule_many(OneOff(task, run_in=start + n, run_key=key) for n, key in enumerate(keys))
        beat.advance(60)
    run_sql(app, tables.fires.update().values(state=state))

    for search, expected in {
        "4711": keys[:2],
        " REMIND  order ": keys[:1],
        "%_": keys[2:3],
        "übers": keys[4:5],
        "GRÖßE-übeR": keys[4:5],
        "СЧЁТ.иВанова(": keys[5:],
        "сч.т": [],
        "\\": [],
    }.items():
        assert [entry.run_key for entry in list_scheduled(search=search)] == expected
        assert [fire.run_key for fire in list_fires(search=search, source="once")] == expected[::-1]
    assert [fire.name for fire in list_fires(search="ANT-47")] == ["tenant-4711"]


def test_a_rare_tag_or_source_reads_no_table_through(app, beat, store_kind):
    task, tags = app.signature("remote"), ["a", "b", "c"]
    create_schedules(
        CronScheduleSpec(task, "@yearly", name=str(n), tags=tags) for n in range(STORED)
    )
    schedule_many(OneOff(task, run_in=9999 * (n % 2), tags=tags) for n in range(2 * STORED))
    beat.advance()
    database = Runtime.of(app).database
    with database.connect() as link:
        for table in LARGE if store_kind != "sqlite" else ():
            link.execute(text(f"ANALYZE {'TABLE' * (store_kind == 'mysql')} {table}"))

    with statements(app) as seen:
        for listing in (list_schedules, list_scheduled, list_fires):
            assert list(listing(tag="rare")) == []
        for source in ("schedule", "backfill"):
            assert list(list_fires(source=source, limit=20)) == []

    with database.raw_connection() as connection:
        assert not [each[0] for each in seen if scans(connection, *each)]
        if store_kind == "postgresql":  # Walking a whole index would not be called a scan.
            plans = str([connection.exec_driver_sql(f"EXPLAIN {s}", p).all() for s, p in seen])
            expected = [f"{table}_tag{place}" for table in LARGE for place in (1, 2, 3)]
            assert [name for name in (*expected, "taskq_fires_source") if name not in plans] == []


@on_sqlite
def test_the_latest_errors_of_many_failures_follow_an_index(app, beat, monkeypatch):
    monkeypatch.setattr(history, "_FEW", 2)
    schedule_many(OneOff(app.signature("remote"), run_in=0) for _ in range(5))
    beat.advance()
    run_sql(app, tables.fires.update().values(state="failed"))
    with statements(app) as seen, Runtime.of(app).reading() as link:
        assert len(overview.errors_of(link, history.FireFilter(state="failed"), 3)) == 3
    with Runtime.of(app).database.raw_connection() as connection:
        statement, parameters = next(each for each in seen if "ORDER BY" in each[0])
        [step] = connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {statement}", parameters)
    assert "taskq_fires_state" in step.detail


@on_postgresql
def test_a_rare_word_is_found_through_an_index(app, beat, migrated_url):
    task = app.signature("remote")
    schedule_many(OneOff(task, run_in=9999 * (n % 2), run_key=f"k{n}") for n in range(2 * STORED))
    schedule_many(OneOff(task, run_in=delay, run_key=f"Иванова-Rare{delay}") for delay in (0, 99))
    beat.advance()
    run_sql(app, tables.fires.update().values(state="succeeded"))
    execute(migrated_url, "VACUUM ANALYZE taskq_once, taskq_fires")

    for word in ("rARe", "иВАНОВА-rare"):
        with statements(app) as seen:
            assert [each.run_key for each in list_scheduled(search=word)] == ["Иванова-Rare99"]
            assert [each.run_key for each in list_fires(search=word)] == ["Иванова-Rare0"]
        with Runtime.of(app).database.raw_connection() as connection:
            plans = str([connection.exec_driver_sql(f"EXPLAIN {s}", p).all() for s, p in seen])
        assert "taskq_once_search" in plans and "taskq_fires_search" in plans
        assert [table for table in LARGE if f"Seq Scan on {table}" in plans] == [], plans


@on_postgresql
@pytest.mark.parametrize("has_extension", [False, True])
def test_a_role_that_may_not_add_an_extension_migrates_and_searches(app, store_url, has_extension):
    role = f"taskq_test_{secrets.token_hex(6)}"
    execute(store_url, f"CREATE ROLE {role}")
    try:
        execute(store_url, f"GRANT CREATE ON SCHEMA public TO {role}")
        if has_extension:
            execute(store_url, f'CREATE SCHEMA "Add ons" AUTHORIZATION {role}')
            execute(store_url, 'CREATE EXTENSION pg_trgm SCHEMA "Add ons"')
        server = make_url(services.admin_url_of("postgresql"))  # A pooler would refuse `options`.
        url = server.set(database=make_url(store_url).database, query={"options": f"-crole={role}"})
        app.conf.taskq_url = url.render_as_string(hide_password=False)
        schema.migrate(Runtime.of(app).database)
        schedule_many([OneOff(app.signature("remote"), run_in=60, run_key="Order-4711")])
        assert [each.run_key for each in list_scheduled(search="der-47")] == ["Order-4711"]
        made = execute(store_url, "SELECT 1 FROM pg_indexes WHERE indexname ~ '^taskq_.*_search'")
        assert len(made) == 2 * has_extension
    finally:
        execute(store_url, f"DROP OWNED BY {role} CASCADE")
        execute(store_url, f"DROP ROLE {role}")
