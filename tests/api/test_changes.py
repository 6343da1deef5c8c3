"""The audit trail, through the Python calls."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from cryptography.fernet import Fernet
from sqlalchemy import select, text

from celery_taskq_beat import (
    CronScheduleSpec,
    InvalidInput,
    OneOff,
    ScheduleExists,
    acting_as,
    aio,
    cancel_many,
    cancel_scheduled,
    create_schedule,
    create_schedules,
    get_schedule,
    list_changes,
    pause,
    reschedule,
    resend,
    resend_many,
    resume,
    schedule_many,
    schedule_once,
    set_limit,
    sync_schedules,
)
from celery_taskq_beat.model.changes import NewChange
from celery_taskq_beat.model.options import STORED_OPTIONS
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import changes, tables
from tests.support.databases import plain_engine
from tests.support.manual import START, at, run_sql, statements
from tests.support.marks import on_sqlite


def trail(**filters):
    """Oldest first."""
    return [(c.action, c.who, c.via, c.fields) for c in list_changes(**filters)][::-1]


def actions(**filters):
    return [action for action, *_ in trail(**filters)]


def iso(time):
    return at(time).isoformat()


def test_a_schedules_life_is_on_record_and_outlasts_it(beat):
    handle = create_schedule("note", "0 * * * *", name="acme", tags=["paid"])
    beat.advance(hours=2)
    with acting_as(" Zoë 山田 "):
        handle.update("30 * * * *", jitter=5, tags=None)
        handle.disable('it\'s "disputed"\n%s')
    handle.enable()
    handle.skip_next()
    handle.unskip()
    fire = handle.run_now(force=True)
    handle.backfill(at("00:00"), at("02:00"))
    handle.cancel_backfills()
    handle.delete()

    note = 'it\'s "disputed"\n%s'
    assert trail(actor="note", name="acme") == [
        ("created", None, "python", {
            "expression": (None, "0 * * * *"), "timezone": (None, "UTC"), "tags": (None, ["paid"]),
        }),
        ("updated", "Zoë 山田", "python", {
            "expression": ("0 * * * *", "30 * * * *"), "jitter": (0, 5), "tags": (["paid"], []),
        }),
        ("disabled", "Zoë 山田", "python", {
            "disabled_by": (None, "operator"), "disabled_note": (None, note),
        }),
        ("enabled", None, "python", {
            "disabled_by": ("operator", None), "disabled_note": (note, None),
        }),
        ("skipped", None, "python", {"slot": (None, iso("02:30"))}),
        ("unskipped", None, "python", {"slot": (None, iso("02:30"))}),
        ("run", None, "python", {"force": (None, True)}),
        ("backfilled", None, "python", {
            "first_slot": (None, iso("00:30")), "last_slot": (None, iso("01:30")),
            "slots": (None, 2),
        }),
        ("backfills_cancelled", None, "python", {"backfills": (None, 1)}),
        ("deleted", None, "python", {
            "expression": ("30 * * * *", None), "timezone": ("UTC", None), "jitter": (5, None),
        }),
    ]  # fmt: skip
    assert handle.changes() == list(list_changes())
    assert [change.made_at for change in handle.changes()] == [at("02:00")] * 9 + [START]
    assert actions(fire_id=fire.id.upper()) == ["run"]


@on_sqlite
def test_a_change_of_any_option_is_recorded(beat):
    new = {
        "timezone": "Asia/Tokyo", "dst_strategy": "skip", "start_at": at("01:00"),
        "end_at": at("01:00", day=20), "exclude": ["2027-03-05"], "roll": "next",
        "run_at_start": True, "catch_up": "none", "catch_up_window": 7, "jitter": 3, "max_runs": 9,
        "overlap": "skip", "identity_key": "k", "payload_factory": "a.b", "tags": ["t"],
        "description": "d",
    }  # fmt: skip
    new |= {name: 99 for name, o in STORED_OPTIONS.items() if o.input == "period"}
    assert new.keys() == STORED_OPTIONS.keys() - {"name"}
    [change, _] = create_schedule("note", "0 9 * * *").update(**new).changes()
    assert change.fields.keys() == new.keys()
    assert change.fields["start_at"] == (None, iso("01:00"))
    assert change.fields["catch_up_window"] == (3600, 99)


def test_what_is_refused_or_changes_nothing_leaves_no_record(beat):
    handle = create_schedule("note", 60, args=[1])
    with pytest.raises(ScheduleExists):
        create_schedules([CronScheduleSpec("other", 60), CronScheduleSpec("note", 60)])
    create_schedule("note", 60, args=[1], replace=True)
    handle.enable().update(jitter=0).cancel_backfills()
    beat.advance(minutes=3)
    handle.backfill(START, beat.now, dry_run=True)
    set_limit("note", None)
    assert not cancel_scheduled("nothing")
    assert actions() == ["created"]


@on_sqlite
@pytest.mark.parametrize("keys", [[], [Fernet.generate_key()]], ids=["plain", "encrypted"])
def test_arguments_are_said_to_change_only_when_they_do_and_never_shown(app, beat, keys):
    entry = {"task": "other", "schedule": 60, "args": ["hunter2"]}
    app.conf.update(taskq_encryption_keys=keys, beat_schedule={"entry": entry})
    beat.tick()
    handle = create_schedule("note", 60, args=["hunter2"], options={"headers": {"a": "hunter2"}})
    handle.update(args=["hunter2"])
    handle.update(static_payload={"password": "hunter2"}, options=None)
    create_schedule(
        "note", 90, args=["hunter2"], static_payload={"password": "hunter2"}, replace=True
    )
    entry["schedule"] = 90
    beat.restart()
    beat.tick()
    with acting_as("maria"):
        schedule_once("note", "hunter2", run_in=5)

    edits = [fields for *_, fields in trail(action="updated")]
    assert edits == [{"arguments": (None, None)}, *[{"expression": ("60", "90")}] * 2]
    assert "hunter2" not in str(run_sql(app, select(tables.changes)))


def test_records_commit_and_roll_back_with_the_callers_transaction(beat, migrated_url):
    handle = create_schedule("note", 60)
    schedule_once("note", run_in=60, run_key="key")
    set_limit("note", 1)
    engine = plain_engine(migrated_url)
    with engine.connect() as connection, acting_as("maria"):
        for end in (connection.rollback, connection.commit):
            assert actions(who="maria") == []
            create_schedule("other", 60, connection=connection)
            handle.disable(connection=connection)
            set_limit("note", 5, connection=connection)
            cancel_scheduled("key", connection=connection)
            schedule_once("note", run_in=60, connection=connection)
            made = actions(who="maria", connection=connection)
            assert made == ["created", "disabled", "capped", "cancelled", "scheduled"]
            end()
    engine.dispose()
    assert actions(who="maria") == made
    assert trail(action="capped")[-1] == ("capped", "maria", "python", {"max_pending": (1, 5)})


@on_sqlite
def test_a_change_that_cannot_be_recorded_is_not_made(app, beat):
    handle = create_schedule("note", 60)
    schedule_once("note", run_in=60, run_key="key")

    def refuse(statement):
        if statement.startswith("INSERT INTO taskq_changes"):
            raise OSError

    for change in (handle.delete, handle.disable, lambda: cancel_scheduled("key")):
        with statements(app, refuse), pytest.raises(OSError):
            change()
    assert handle.refresh().enabled
    assert cancel_scheduled("key")


def test_declarations_and_beat_say_that_it_was_them(app, beat, factories):
    path = factories.add(lambda _slot: {}["hunter2"], "broken")
    entry = {"task": "note", "schedule": 60, "payload_factory": path}
    app.conf.beat_schedule = {"entry": entry}
    beat.advance(minutes=10)
    for schedule in ({"entry": entry}, {"entry": entry}, {"entry": entry | {"task": "other"}}, {}):
        app.conf.beat_schedule = schedule
        beat.restart()
        beat.tick()

    [created, *later] = trail(schedule_id=get_schedule("other", "entry").id)
    assert created[:3] == ("created", None, "declaration")
    assert later == [
        ("disabled", None, "beat", {
            "disabled_by": (None, "auto"), "consecutive_failures": (None, 3),
        }),
        ("enabled", None, "declaration", {"disabled_by": ("auto", None)}),
        ("updated", None, "declaration", {"actor": ("note", "other")}),
        ("retired", None, "declaration", {"retired": (False, True)}),
    ]  # fmt: skip


def test_one_offs_are_recorded_when_someone_acts_and_when_they_are_cancelled(app, beat):
    schedule_many([OneOff("note", run_in=0), OneOff("note", run_in=60, run_key="other")])
    with statements(app) as seen:
        schedule_once("note", run_at=at("01:00"), run_key="key")
    assert len(seen) == 1
    assert len(beat.tick()) == 1
    assert trail() == []

    with acting_as("maria"):
        assert schedule_once("note", run_at=at("02:00"), run_key="key").replaced
        cancel_scheduled("key")
    cancel_scheduled("other")
    assert trail(run_key="key") == [
        ("scheduled", "maria", "python", {"run_at": (iso("01:00"), iso("02:00"))}),
        ("cancelled", "maria", "python", {"run_at": (iso("02:00"), None)}),
    ]
    assert trail(run_key="other") == [
        ("cancelled", None, "python", {"run_at": (iso("00:01"), None)})
    ]


def test_a_resend_is_among_the_changes_of_the_fire_and_its_schedule(beat):
    handle = create_schedule("boom", 60)
    failed, unstarted = beat.advance(minutes=2)
    beat.run(failed)
    new = resend(failed.id)
    resend(unstarted.id)
    assert [(c.action, c.fire_id, c.fields) for c in handle.changes(2)] == [
        ("resent", unstarted.id, {"copy": (1, 2)}),
        ("resent", failed.id, {"resent_as": (None, new.id)}),
    ]


@on_sqlite
def test_pauses_bulk_calls_and_syncs_make_a_record_for_each_row(beat):
    schedule_many(OneOff("boom", run_in=60 * (n // 2), run_key=str(n)) for n in range(4))
    beat.run(*beat.tick())
    with acting_as("maria"):
        pause(note="maintenance")
        resume()
        resend_many(state="failed")
        reschedule("2", run_in=600)
        cancel_many(actor="boom")
        for when in (60, 60, 90):
            sync_schedules([CronScheduleSpec("note", when)], tag="synced")
        sync_schedules([CronScheduleSpec("other", 60)], tag="synced")
    made = actions(who="maria")
    assert made[:7] == ["paused", "resumed", "resent", "resent", "moved", "cancelled", "cancelled"]
    assert actions(actor="note") == ["created", "updated", "deleted"]
    assert len(made) == 11


@on_sqlite
def test_each_task_and_thread_has_its_own_name(beat):
    async def create(who):
        with acting_as(who):
            await asyncio.sleep(0)
            await aio.create_schedule("note", 60, name=who)

    async def main():
        await asyncio.gather(create("ana"), create("bo"))
        handle = await aio.get_schedule("note", "ana")
        assert await handle.changes() == await aio.list_changes(who="ana") != []

    asyncio.run(main())
    with acting_as("outer"), ThreadPoolExecutor(1) as pool:
        with pytest.raises(ZeroDivisionError), acting_as("inner"):
            _ = 1 / 0
        create_schedule("note", 60, name="outer")
        pool.submit(create_schedule, "note", 60, name="thread", app=beat.app).result()
    assert {change.name: change.who for change in list_changes()} == {
        "ana": "ana", "bo": "bo", "outer": "outer", "thread": None,
    }  # fmt: skip


@pytest.mark.parametrize("name", [None, "", "  ", 7, "a\0b", "x" * 256])
def test_a_name_that_says_nothing_or_cannot_be_stored_is_refused(name):
    with pytest.raises(InvalidInput, match="name"), acting_as(name):
        pass


@on_sqlite
@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"action": "disable"}, "Did you mean 'disabled'"),
        ({"via": "cli"}, "Choose from: python"),
        ({"before": "x"}, "before"),
        ({"schedule_id": 2**63}, "schedule_id"),
        ({"since": "soon"}, "since"),
    ],
)
def test_a_bad_filter_is_refused(beat, filters, message):
    with pytest.raises(InvalidInput, match=message):
        list_changes(**filters)


def test_pages_are_complete_and_stable_while_changes_are_made(beat):
    create_schedules(CronScheduleSpec("note", "@yearly", name=str(n)) for n in range(1100))
    beat.clock.advance(60)
    create_schedule("other", 60)
    whole = list(list_changes())
    assert len({change.id for change in whole}) == len(whole) == 1101
    assert list(list_changes(since=beat.now)) == whole[:1]
    assert list(list_changes(until=beat.now)) == whole[1:]
    assert list(list_changes(fire_id="é")) == []

    paged = list(list_changes(limit=1))
    while page := list(list_changes(before=paged[-1].id, limit=400)):
        paged += page
        create_schedule("other", 60, name=str(len(paged)))
    assert paged == whole


def test_no_filter_sorts_or_scans_the_trail(app, beat, store_kind):
    with Runtime.of(app).writing() as link, acting_as("ana"):
        changes.record(link, [NewChange("run", "note", "n", 1, "k", "f")] * 3000)
    with Runtime.of(app).reading() as link:
        link.execute(text(f"ANALYZE {'TABLE' * (store_kind == 'mysql')} taskq_changes"))
    middle = list(list_changes(limit=1500))[-1].id
    filters = {
        "actor": ("note", "other"), "name": ("n", "x"), "schedule_id": (1, 2),
        "run_key": ("k", "x"), "fire_id": ("f", "x"), "who": ("ana", "x"),
        "via": ("python", "page"), "action": ("run", "moved"), "since": (START, at("01:00")),
    }  # fmt: skip
    with statements(app) as seen:
        for name, (common, unused) in filters.items():
            assert len(list(list_changes(**{name: common}, before=middle, limit=20))) == 20
            assert list(list_changes(**{name: unused}, limit=20)) == []
    with Runtime.of(app).database.raw_connection() as connection:
        for statement, parameters in seen:
            explain = "EXPLAIN QUERY PLAN" if store_kind == "sqlite" else "EXPLAIN"
            plan = str(connection.exec_driver_sql(f"{explain} {statement}", parameters).all())
            is_few = "rows=1 " in plan
            bad = ("SCAN taskq", "TEMP B-TREE", "Seq Scan", "filesort", *["Sort"] * (not is_few))
            assert not any(word in plan for word in bad), statement


def test_old_records_are_pruned_in_steps_and_routine_ones_with_history(app, beat):
    app.conf.taskq_audit_retention = "30 days"
    create_schedules(CronScheduleSpec("note", "@yearly", name=str(n)) for n in range(1500))
    schedule_many(OneOff("note", run_in=60, run_key=key) for key in "ab")
    cancel_scheduled("a")
    with acting_as("maria"):
        cancel_scheduled("b")

    def left_after(days):
        beat.clock.advance(timedelta(days=days))
        beat.tick()
        return len(list(list_changes()))

    assert left_after(6) == 1502
    assert left_after(2) == 1501
    assert actions(run_key="b") == ["cancelled"]
    create_schedule("other", "@yearly")
    assert [left_after(days) for days in (21, 2, 0)] == [1502, 502, 1]
