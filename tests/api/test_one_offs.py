import sqlite3
from datetime import UTC, datetime, timedelta, timezone

import pytest
from celery import chain, chord
from cryptography.fernet import Fernet
from sqlalchemy import select
from sqlalchemy.orm import Session

from celery_taskq_beat import (
    Actor,
    CronScheduleSpec,
    InvalidInput,
    NotFound,
    OneOff,
    UnknownActor,
    cancel_scheduled,
    create_schedule,
    create_schedules,
    list_fires,
    list_scheduled,
    resend,
    schedule_many,
    schedule_once,
    set_limit,
)
from celery_taskq_beat.api.maintenance import reseal
from celery_taskq_beat.store import tables
from tests.support.databases import plain_engine
from tests.support.manual import START, at, before_the_claim, run_sql
from tests.support.marks import on_servers, on_sqlite


@pytest.fixture
def engine(migrated_url):
    return plain_engine(migrated_url)


def pending():
    return [entry.run_key for entry in list_scheduled()]


def test_it_fires_once_at_the_exact_time(beat, tasks):
    when = at("09:00:00.000250")
    entry = schedule_once(tasks.note, 1, run_at=when, tags=["x"], priority=0, queue="q", key="v")
    assert beat.advance_to(when - timedelta.resolution) == []
    (task,) = beat.advance(days=1)
    assert (task.sent_at, task.task_id, task.run_key) == (when, entry.task_id, entry.run_key)
    assert (task.args, task.kwargs, task.options) == (
        [1],
        {"key": "v"},
        {"priority": 0, "queue": "q"},
    )
    assert pending() == []
    assert [(fire.source, fire.state) for fire in list_fires(tag="x")] == [("once", "sent")]


def test_instants_come_back_unchanged(beat):
    given = [
        datetime(2040, 1, 1, 0, 0, 0, 600000, tzinfo=UTC),
        datetime(2040, 1, 2, 8, tzinfo=timezone(timedelta(hours=8))),
        datetime(2040, 1, 3),
    ]
    schedule_many(OneOff("note", run_at=moment) for moment in reversed(given))
    assert [entry.run_at for entry in list_scheduled()] == [
        *given[:2],
        given[2].replace(tzinfo=UTC),
    ]
    assert len(list(list_scheduled(before=given[1]))) == 1


def test_the_same_run_key_replaces(beat):
    first = schedule_once("note", "old", run_in=60, run_key="k")
    second = schedule_once("other", "new", run_in="2 min", run_key="k")
    assert (first.replaced, second.replaced) == (False, True)
    assert [(t.actor, t.args, t.slot) for t in beat.advance(hours=1)] == [
        ("other", ["new"], at("00:02"))
    ]
    assert not schedule_once("note", run_in=60, run_key="k").replaced


def test_keys_are_exact_text(beat):
    keys = [
        "key",
        "KEY",
        "key ",
        "kéy",
        "🔑",
        "'; DROP TABLE taskq_once; --",
        "%",
        '{"a",b}\\',
        "NULL",
    ]
    schedule_many(OneOff("note", run_in=60, run_key=key) for key in keys)
    assert sorted(pending()) == sorted(keys)
    assert (cancel_scheduled("KEY"), cancel_scheduled("KEY")) == (True, False)
    assert len(beat.advance(60)) == len(keys) - 1


def test_a_late_one_off_is_never_dropped(beat):
    schedule_once("note", run_at=START - timedelta(days=400))
    assert len(beat.tick()) == 1


def test_many_at_once(beat):
    schedule_once("note", run_in=1, run_key="7")
    entries = schedule_many(
        OneOff("note", [n], run_in=1 + n % 3, run_key=str(n % 1200)) for n in range(1201)
    )
    assert [entry.run_key for entry in entries if entry.replaced] == ["7"]
    assert len(pending()) == 1200
    assert sorted(task.args[0] for task in beat.advance(5)) == list(range(1, 1201))


def test_payloads_near_the_limit(beat):
    blobs = [str(n) * 1_000_000 for n in range(10)]
    schedule_many(OneOff("note", [blob], run_in=1) for blob in [*blobs, "small"])
    assert sorted(task.args[0] for task in beat.advance(1)) == [*blobs, "small"]


@pytest.mark.parametrize(
    ("rival", "answer", "slots"),
    [
        (lambda: cancel_scheduled("k"), True, []),
        (
            lambda: schedule_once("note", run_at=at("05:00"), run_key="k").replaced,
            True,
            [at("05:00")],
        ),
    ],
)
def test_a_cancel_or_move_before_the_claim_wins(app, beat, rival, answer, slots):
    beat.tick()
    schedule_once("note", run_at=START, run_key="k")
    answers = []
    with before_the_claim(app, lambda: answers.append(rival())):
        assert beat.tick() == []
    assert answers == [answer]
    assert [task.slot for task in beat.advance(days=1)] == slots


def test_an_idempotency_key_outlives_history(beat):
    beat.inline = True
    first = schedule_once("note", run_in=1, idempotency_key="charge")
    schedule_once("note", run_in=1, idempotency_key="charge")
    schedule_once("note", run_in=9, idempotency_key="charge")
    assert [task.task_id for task in beat.advance(days=30)] == [first.task_id]
    assert list(list_fires()) == []
    again = schedule_once("note", run_in=1, idempotency_key="charge")
    assert (again.was_existing, again.task_id, pending()) == (True, first.task_id, [])


@pytest.mark.parametrize("days_later", [0, 30])
def test_a_failure_frees_the_idempotency_key(beat, days_later):
    beat.inline = True
    schedule_once("boom", run_in=0, idempotency_key="charge")
    beat.advance(days=days_later)
    assert not schedule_once("note", run_in=0, idempotency_key="charge").was_existing
    assert len(beat.tick()) == 1


def test_resend(beat):
    beat.inline = True
    schedule_once("boom", 1, run_in=0, run_key="k", idempotency_key="charge")
    schedule_once("note", run_in=0)
    failed, fine = beat.tick()
    beat.inline = False
    new = resend(f" {failed.id.upper()} ")
    assert [(t.task_id, t.args, t.run_key) for t in beat.tick()] == [(new.task_id, [1], "k")]
    assert schedule_once("boom", run_in=0, idempotency_key="charge").task_id == new.task_id
    for fire_id, words in ((failed.id, "resent|key"), (fine.id, "is succeeded"), ("é", "no fire")):
        with pytest.raises(InvalidInput, match=words):
            resend(fire_id)


def test_an_unstarted_fire_is_resent_as_its_next_copy(beat, tasks):
    create_schedule(tasks.note.s(1).set(countdown=600), "@yearly").run_now()
    (first,) = beat.tick()
    beat.clock.advance(100)
    assert resend(first.id).id == first.id
    (second,) = beat.tick()
    assert (second.task_id, second.message.copy) == (first.task_id, 2)
    assert second.options["countdown"] == 500
    beat.run(second, first)
    assert len(tasks.ran) == 1


def test_canvases(app, beat, tasks):
    beat.inline = True
    schedule_once(chain(tasks.note.s(1), tasks.other.si(2)), run_in=0)
    schedule_once(chord([tasks.note.si(3), tasks.note.si(4)], tasks.other.si(5)), run_in=1)
    beat.advance(1)
    assert [args for _, args, _ in tasks.ran] == [(1,), (2,), (3,), (4,), (5,)]
    assert [fire.state for fire in list_fires()] == ["succeeded"] * 2


@on_sqlite
def test_a_reserved_name_goes_through_a_signature(app, beat):
    @app.task(name="move", shared=False)
    def move(queue="default"): ...

    with pytest.raises(InvalidInput, match=r"queue= is ambiguous.*task\.s\(queue="):
        schedule_once(move, run_in=0, queue="x")
    schedule_once(move.s(queue="x"), run_in=0, queue="y")
    assert [(task.kwargs, task.options) for task in beat.tick()] == [
        ({"queue": "x"}, {"queue": "y"})
    ]


@on_sqlite
@pytest.mark.parametrize(
    ("actor", "given", "words"),
    [
        ("notte", {}, "Did you mean 'note'"),
        (print, {}, "Give a Celery task"),
        ("note", {"run_at": None}, "either run_at"),
        ("note", {"run_in": 5}, "either run_at"),
        ("note", {"run_at": "tomorrow"}, "'tomorrow' is not an instant"),
        ("note", {"run_at": START.date()}, "is not an instant"),
        ("note", {"run_at": None, "run_in": -1}, "0 or more"),
        ("note", {"run_key": "k" * 256}, "256 characters"),
        ("note", {"run_key": 7}, "not text"),
        ("note", {"run_key": " "}, "blank"),
        ("note", {"idempotency_key": "a\0"}, "NUL"),
        ("note", {"priority": 256}, "0 to 255"),
        ("note", {"tags": ["a\nb"]}, "control character"),
        ("note", {"ids": {"secret"}}, "'ids'"),
        ("note", {"blob": "x" * 2**20}, "taskq_max_payload_size"),
        ("note", {"connection": sqlite3.connect(":memory:")}, "SQLAlchemy Connection"),
        ("strict", {"countdown": 5}, "do not fit 'strict'"),
    ],
)
def test_bad_input_stores_nothing(app, beat, actor, given, words):
    @app.task(name="strict", shared=False)
    def strict(): ...

    with pytest.raises(InvalidInput, match=words) as raised:
        schedule_once(actor, **{"run_at": START} | given)
    assert "secret" not in str(raised.value)
    assert pending() == []


@on_sqlite
def test_one_bad_entry_stores_none_of_many(app, beat, tasks):
    with pytest.raises(UnknownActor):
        schedule_many([OneOff("note", run_in=1), OneOff("missing", run_in=1)])
    with pytest.raises(InvalidInput, match="sets countdown"):
        schedule_once(tasks.note.s().set(countdown=5), run_in=1)
    assert pending() == []
    assert schedule_once(app.signature("other.service"), run_in=1).actor == "other.service"


@pytest.mark.parametrize("opened", [lambda engine: engine.connect(), Session])
def test_it_commits_or_rolls_back_with_the_caller(beat, engine, opened):
    schedule_once("note", run_in=60, run_key="old")
    for end, expected in (("rollback", ["old"]), ("commit", ["a", "b", "c"])):
        with opened(engine) as connection:
            schedule_once("note", run_in=1, run_key="a", connection=connection)
            schedule_many(
                [OneOff("note", run_in=2, run_key=k) for k in "bc"], connection=connection
            )
            assert cancel_scheduled("old", connection=connection)
            handle = create_schedule("other", "@daily", connection=connection)
            handle.run_now(connection=connection)
            assert [entry.run_key for entry in list_scheduled(connection=connection)] == list("abc")
            getattr(connection, end)()
        assert pending() == expected
        assert len(beat.tick()) == (end == "commit")
        if end == "rollback":
            with pytest.raises(NotFound):
                handle.refresh()


@on_servers
def test_a_callers_long_transaction_holds_up_no_other_fire(beat, engine):
    keys = [f"{n:03}" for n in range(600)]
    schedule_many(OneOff("note", run_in=1, run_key=key) for key in keys)
    schedule_once("other", run_in=2)
    with engine.connect() as connection:
        schedule_many(
            [OneOff("note", run_in=99, run_key=key) for key in keys], connection=connection
        )
        assert [task.actor for task in beat.advance(5)] == ["other"]
    assert len(beat.advance(1)) == 600


def test_encryption_and_key_rotation(app, beat, caplog):
    def use(*keys):
        app.conf.taskq_encryption_keys = keys
        beat.restart()
        return beat.tick()

    old, new = Fernet.generate_key(), Fernet.generate_key()
    app.conf.beat_schedule = {"a": {"task": "note", "schedule": 3600, "args": ["secret"]}}
    use(old)
    create_schedule("other", "@daily", args=["secret"]).run_now()
    for minutes in (1, 9):
        schedule_once("note", "secret", run_in=60 * minutes, run_key=str(minutes))
    for table in (tables.schedules, tables.once, tables.fires):
        assert {b"secret" in row.payload for row in run_sql(app, select(table))} == {False}

    assert use(new) + beat.advance(minutes=2) == []
    assert "taskq_encryption_keys" in next(list_scheduled()).error
    assert "taskq_encryption_keys" in next(list_fires(state="unsent")).error
    assert reseal() == (0, 4)

    fired = use(new, old) + beat.advance(minutes=2)
    assert reseal().unreadable == 0
    fired += use(new) + beat.advance_to(at("01:00"))
    assert [task.args for task in fired] == [["secret"]] * 4
    assert "secret" not in caplog.text


@on_servers
@pytest.mark.parametrize(
    "call",
    [
        lambda handle, c: handle.delete(connection=c),
        lambda handle, c: handle.update(args=[1], connection=c),
        lambda handle, c: handle.run_now(connection=c),
        lambda _, c: set_limit("note", 9, connection=c),
        lambda _, c: create_schedules(
            [CronScheduleSpec("note", 9, name=n) for n in "abcde"], connection=c
        ),
        lambda _, c: create_schedules(
            [CronScheduleSpec("note", 9, name=n) for n in "vwxyz"], True, connection=c
        ),
    ],
)
def test_an_open_change_to_schedules_holds_up_no_other(beat, tasks, engine, call):
    solo = tasks.add("solo", base=Actor, singleton=True)
    handle = create_schedule(solo, "@daily")
    create_schedule(solo, 1, name="rival")
    create_schedules(CronScheduleSpec("note", "@daily", name=name) for name in "vwxyz")
    create_schedule("other", 1, catch_up="latest")
    beat.tick()
    with engine.connect() as connection:
        call(handle, connection)
        beat.clock.advance(3)
        assert "other" in [task.actor for task in beat.tick()]


@on_sqlite
def test_a_task_may_have_a_parameter_named_actor(beat):
    schedule_once("note", run_in=0, actor="clerk")
    schedule_once(actor="other", run_in=1)
    assert [(t.actor, t.kwargs) for t in beat.advance(1)] == [
        ("note", {"actor": "clerk"}),
        ("other", {}),
    ]
