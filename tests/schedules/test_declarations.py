import subprocess
import sys
from contextlib import ExitStack

import pytest
from celery import Celery
from celery.schedules import crontab

from celery_taskq_beat import (
    CronScheduleSpec,
    InvalidInput,
    ScheduleOwnedByCode,
    StoreNotReady,
    TaskqError,
    create_schedule,
    cron,
    get_registered_crons,
    get_schedule,
    list_schedules,
    register_cron,
)
from celery_taskq_beat.api.maintenance import sync
from celery_taskq_beat.testing import ManualBeat, ManualClock
from tests.support.manual import START, at, events, names, statements
from tests.support.marks import on_sqlite


def hourly(*keys, **options):
    return {key: {"task": "note", "schedule": crontab(minute=0), **options} for key in keys}


def states(app=None):
    return {handle.name: handle.state for handle in list_schedules(app=app)}


def redeploy(beat, beat_schedule):
    beat.app.conf.beat_schedule = beat_schedule
    beat.restart()
    beat.tick()


@pytest.fixture
def release(migrated_url):
    """`release(beat_schedule)` starts a beat of that release, on one store and one clock."""
    clock = ManualClock(START)
    with ExitStack() as stack:

        def start(beat_schedule, name="proj"):
            app = Celery(name, broker="memory://", set_as_current=False, fixups=[])
            app.conf.update(beat_schedule=beat_schedule, result_expires=None)
            beat = stack.enter_context(ManualBeat(app, url=migrated_url, clock=clock))
            beat.tick()
            return beat

        yield start


def test_a_release_changes_only_what_code_owns(beat):
    redeploy(beat, hourly("A", "B"))
    create_schedule("note", "0 * * * *", name="C")
    get_schedule("note", "A").disable()
    redeploy(beat, hourly("A", "B2", args=[2]))
    assert states() == {"A": "disabled", "B": "retired", "B2": "enabled", "C": "enabled"}
    assert sorted(names(beat.advance(hours=1))) == ["B2", "C"]


def test_a_retired_schedule_comes_back_with_its_state(beat):
    redeploy(beat, hourly("A", "B"))
    beat.advance(hours=1)
    get_schedule("note", "B").disable(note="why")
    redeploy(beat, {})
    assert beat.advance(hours=2, minutes=30) == []
    redeploy(beat, hourly("A", "B"))
    assert get_schedule("note", "B").disabled_note == "why"
    assert [task.slot for task in beat.advance(minutes=30)] == [at("04:00")]
    assert len(get_schedule("note", "A").history()) == 2


def test_an_entry_may_change_from_a_crontab_to_an_interval(beat):
    redeploy(beat, hourly("A"))
    before = get_schedule("note", "A").id
    redeploy(beat, hourly("A", schedule=25 * 60))
    assert [task.slot for task in beat.advance(hours=1)] == [at("00:25"), at("00:50")]
    assert [handle.id for handle in list_schedules()] == [before]


def test_a_restart_with_the_same_declarations_writes_no_schedule(app, beat):
    redeploy(beat, hourly("A"))
    before = get_schedule("note", "A").row
    beat.clock.advance(60)
    redeploy(beat, hourly("A"))
    assert get_schedule("note", "A").row == before


def test_enabled_false_in_code(beat):
    redeploy(beat, hourly("A", enabled=False))
    assert get_schedule("note", "A").disabled_by == "code"
    redeploy(beat, hourly("A"))
    assert names(beat.advance(hours=1)) == ["A"]


def test_code_never_changes_an_operators_schedule(beat, caplog):
    create_schedule("note", "0 5 * * *", name="mine")
    redeploy(beat, hourly("mine") | hourly("seed", owner="operator"))
    get_schedule("note", "seed").update("0 6 * * *")
    redeploy(beat, hourly("seed", owner="operator", args=[1]))
    redeploy(beat, {})
    assert [(t.name, t.slot.hour, t.args) for t in beat.advance(hours=7)] == [
        ("mine", 5, []),
        ("seed", 6, []),
    ]
    assert "An operator owns the schedule 'mine'" in caplog.text


def test_only_code_edits_or_deletes_a_live_declared_schedule(beat):
    redeploy(beat, hourly("A"))
    handle = get_schedule("note", "A")
    for attempt in (
        handle.delete,
        lambda: handle.update(60),
        lambda: create_schedule("note", 60, name="A", replace=True),
    ):
        with pytest.raises(ScheduleOwnedByCode, match="declared in code"):
            attempt()
    redeploy(beat, {})
    assert (handle.update(60).owner, handle.state) == ("operator", "enabled")


@on_sqlite
@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"task": "note"}, "has no 'schedule'"),
        ({"schedule": 5}, "has no 'task'"),
        ("note", "Give a dict"),
        ({"task": "note", "schedule": "61 * * * *"}, "61"),
        ({"task": "note", "schedule": 5, "timezon": "UTC"}, "Did you mean 'timezone'"),
        ({"task": "note", "schedule": 5, "args": "secret"}, "Give a list"),
        ({"task": "note", "schedule": 5, "args": [{"secret"}]}, "set"),
        ({"task": "note", "schedule": 5, "exclude": ["* * * * *"]}, "exclude"),
        ({"task": "note", "schedule": 5, "kwargs": {"a": 1}, "payload_factory": "a.b"}, "Keep one"),
    ],
)
def test_a_bad_entry_is_reported_and_the_others_run(beat, caplog, entry, words):
    redeploy(beat, {"bad": entry} | hourly("good"))
    assert names(beat.advance(hours=1)) == ["good"]
    (error,) = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    assert "'bad' will not run" in error and words in error
    assert "secret" not in caplog.text


def test_an_unknown_task_only_warns_in_beat_schedule(beat, caplog):
    cron("0 * * * *", "notte", name="refused")
    redeploy(beat, {"remote": {"task": "nite", "schedule": 3600}})
    assert names(beat.advance(hours=1)) == ["remote"]
    assert "no task 'notte'. Did you mean 'note'?" in caplog.text
    assert "no task 'nite'; it is sent by name" in caplog.text


def test_keys_that_hold_arguments_or_are_too_long_are_hashed(app, beat, tasks, caplog):
    app.add_periodic_task(3600, tasks.note.s("secret-1"))
    app.add_periodic_task(3600, tasks.note.s("secret-2"))
    app.add_periodic_task(3600, tasks.note.s("named"), name="x" * 300)
    fired = beat.advance(hours=1)
    assert sorted(task.args[0] for task in fired) == ["named", "secret-1", "secret-2"]
    assert [len(task.name) for task in fired] == [16] * 3
    assert "secret" not in caplog.text


def test_cron_declares_for_one_app(app, beat, tasks):
    spec = cron("0 * * * *", tasks.note, name="acme", static_payload={"tenant": "acme"})
    by_hand = register_cron(CronScheduleSpec("other", 3600))
    cron("0  * * * *", "note", name="acme", static_payload={"tenant": "acme"})
    assert get_registered_crons() == [spec, by_hand]
    assert get_registered_crons(app=Celery("another", set_as_current=False)) == []
    assert {task.actor: task.kwargs for task in beat.advance(hours=1)} == {
        "note": {"tenant": "acme"},
        "other": {},
    }
    with pytest.raises(AttributeError):
        spec.name = "other"


def test_declaring_twice_differently_names_both(beat, tasks, caplog):
    cron("0 5 * * *", tasks.note, name="A")
    with pytest.raises(InvalidInput, match=r"0 5 \* \* \*.*0 6 \* \* \*"):
        cron("0 6 * * *", tasks.note, name="A")
    redeploy(beat, hourly("A"))
    assert "the beat_schedule entry 'A' ('0 * * * *') and as CronScheduleSpec" in caplog.text


def test_a_shared_task_may_be_declared_before_the_app_exists():
    program = """
from celery import Celery, shared_task
from celery_taskq_beat import cron, get_registered_crons

@shared_task(name="early")
def early(): ...

cron("@daily", early)
print([spec.actor.name for spec in get_registered_crons(app=Celery("late"))])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "['early']\n"


def test_an_old_beat_that_restarts_undoes_nothing_until_the_new_ones_stop(release):
    old = release(hourly("A", "B"))
    new = release(hourly("A", "B2"))
    old.restart()
    old.tick()
    assert states(new.app) == {"A": "enabled", "B": "retired", "B2": "enabled"}
    new.restart()
    old.advance(seconds=5)
    assert states(old.app) == {"A": "enabled", "B": "enabled", "B2": "retired"}


def test_a_killed_beat_rules_until_its_heartbeat_lapses(release):
    old = release(hourly("A"))
    release(hourly("B"))
    old.advance(seconds=29)
    assert states(old.app) == {"A": "retired", "B": "enabled"}
    old.advance(seconds=5)
    assert states(old.app) == {"A": "enabled", "B": "retired"}


def test_a_beat_leaves_declarations_that_it_does_not_share(release):
    old = release(hourly("same", "changed"))
    new = release(hourly("same") | hourly("changed", args=[2]))
    new.advance_to(at("00:59:59"))
    old.clock.advance(1)
    assert names(old.tick()) == ["same"]
    with statements(old.app) as seen:
        assert old.advance() == []
    reads = [statement for statement, _ in seen if statement.startswith("SELECT")]
    # One tick, with no spinning: a look, two pages of due rows, and the counting of outcomes.
    assert len(reads) == 1 + 2 + 3
    assert [(task.name, task.args) for task in new.tick()] == [("changed", [2])]


def test_in_a_rollout_a_factory_that_cannot_be_imported_is_deferred(release, caplog):
    caplog.set_level("INFO")
    old, new = release(hourly("A")), release(hourly("B"))
    handle = create_schedule(old.app.signature("x"), 10, payload_factory="new.module", app=old.app)
    assert old.advance(seconds=25) == []
    assert (handle.refresh().consecutive_failures, handle.next_slot) == (0, at("00:00:10"))
    assert events(caplog, "cron-fire-budget-deferred")
    new.restart()
    old.advance(seconds=5)
    assert "cannot be imported" in handle.refresh().last_fire_error


def test_another_apps_beat_refuses_to_start(release):
    ours = release(hourly("A"))
    with pytest.raises(StoreNotReady, match=r"'proj', not 'shop'.*sync --adopt"):
        release({}, name="shop")
    assert states(ours.app) == {"A": "enabled"}


def test_sync(app, beat):
    redeploy(beat, hourly("A"))
    app.conf.beat_schedule = hourly("B")
    planned = sync(dry_run=True)
    assert (planned.changes.created, planned.changes.retired) == ([("note", "B")], [("note", "A")])
    with pytest.raises(TaskqError, match="live with other declarations"):
        sync()
    assert states() == {"A": "enabled"}
    beat.restart()
    app.main = "renamed"
    with pytest.raises(StoreNotReady):
        sync()
    sync(adopt=True)
    assert states() == {"A": "retired", "B": "enabled"}
    assert names(beat.advance(hours=1)) == ["B"]


def test_add_periodic_task_takes_schedule_options(app, beat, tasks):
    app.add_periodic_task(
        crontab(hour=12, minute=0), tasks.note.s(), timezone="Asia/Tokyo", queue="q"
    )
    assert [(task.slot, task.options) for task in beat.advance(days=1)] == [
        (at("03:00"), {"queue": "q"})
    ]


def test_code_takes_over_once_the_operators_schedule_is_deleted(beat):
    handle = create_schedule("note", "0 5 * * *", name="A")
    redeploy(beat, hourly("A"))
    handle.delete()
    beat.advance(seconds=5)
    assert names(beat.advance(hours=1)) == ["A"]


def test_plain_arguments_need_no_accepted_serializer(beat):
    redeploy(beat, hourly("A", args=[(1, 2)], options={"serializer": "pickle"}))
    assert [(t.args, t.options) for t in beat.advance(hours=1)] == [
        ([(1, 2)], {"serializer": "pickle"})
    ]
