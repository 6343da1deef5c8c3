from datetime import datetime, timedelta

import pytest
from celery.schedules import crontab, solar

from celery_taskq_beat import (
    CronScheduleSpec,
    InvalidInput,
    NotFound,
    ScheduleExists,
    TaskqError,
    create_schedule,
    create_schedules,
    get_schedule,
    list_fires,
    list_schedules,
)
from tests.support.manual import START, at, slots
from tests.support.marks import on_sqlite


def listed(**filters):
    return [handle.name for handle in list_schedules(**filters)]


def test_every_field_comes_back(app, beat):
    app.conf.timezone = "Asia/Tokyo"
    given = {
        "name": "é 🔑",
        "args": [1],
        "static_payload": {"at": START},
        "options": {"queue": "q", "priority": 0},
        "dst_strategy": "allof",
        "catch_up": "latest",
        "catch_up_window": timedelta(minutes=5),
        "identity_key": "k",
        "overlap": "buffer_one",
        "jitter": timedelta(seconds=1.5),
        "start_at": at("01:00:00.5"),
        "end_at": at("09:00", day=9),
        "max_runs": 5,
        "exclude": ("2027-03-02",),
        "tags": ("a", "b"),
        "description": "two\nlines",
    }
    created = create_schedule("note", "0 9 * * *", **given)
    handle = get_schedule("note", "é 🔑")
    assert {name: getattr(handle, name) for name in given} == given
    assert (handle.id, handle.owner, handle.timezone) == (created.id, "operator", "Asia/Tokyo")
    assert handle.next_slots(2) == [at("00:00", day=3), at("00:00", day=4)]


def test_names_are_case_sensitive_and_unique(beat):
    for name in ("acme", "ACME", "acme "):
        create_schedule("note", 60, name=name)
    with pytest.raises(ScheduleExists, match="replace=True"):
        create_schedule("note", 5, name="acme")
    assert len(beat.advance(60)) == 3


def test_replace_is_an_edit_that_keeps_a_disable(beat):
    first = create_schedule("note", 60, description="old").disable(note="unpaid")
    second = create_schedule("note", "@daily", replace=True)
    assert (second.id, second.disabled_note, second.description) == (first.id, "unpaid", None)
    assert first.refresh().expression == "@daily"


def test_bulk_is_all_or_nothing(beat):
    specs = [
        CronScheduleSpec(f"{'note' if n % 2 else 'other'}", 60 + n, name=f"{n:04}")
        for n in range(1100)
    ]
    create_schedules(specs[-1:])
    for bad in (specs, specs[:2] * 2):
        with pytest.raises(ScheduleExists):
            create_schedules(bad)
        assert listed() == ["1099"]
    handles = create_schedules(specs, replace=True)
    assert [handle.name for handle in handles] == [spec.name for spec in specs] == sorted(listed())


def test_many_actors_at_once(app, beat):
    specs = [CronScheduleSpec(app.signature(f"remote.{n}"), 60) for n in range(45)]
    assert len({handle.id for handle in create_schedules(specs)}) == len(beat.advance(60)) == 45


def test_listing_filters(beat):
    create_schedule("note", 60, name="a", tags=["Billing", "50%"])
    create_schedule("note", 60, name="b", tags="billing", enabled=False)
    create_schedule("other", 60, name="c", tags=["billing-eu"], max_runs=1)
    beat.advance(60)
    assert listed(actor="note") == ["a", "b"]
    assert [listed(tag=tag) for tag in ("billing", "Billing", "50%", "%")] == [
        ["b"],
        ["a"],
        ["a"],
        [],
    ]
    states = ("enabled", "Disabled", "finished", "retired")
    assert [listed(state=state) for state in states] == [["a"], ["b"], ["c"], []]


def test_update_changes_only_what_is_given(beat, tasks):
    when = crontab(minute=0, hour=22, day_of_month="1-7", day_of_week="sat")
    handle = create_schedule(
        tasks.note.s(1).set(queue="q"), when, static_payload={"a": 1}, tags=["t"]
    )
    handle.update(static_payload={"b": 2}, tags=None)
    (task,) = beat.advance(days=14)
    assert (task.slot, task.args, task.kwargs) == (at("22:00", day=6), [1], {"b": 2})
    assert (task.options, handle.tags) == ({"queue": "q"}, ())


def test_skip_next(beat):
    handle = create_schedule("note", "@hourly")
    assert handle.skip_next(slot=at("01:00")) == at("01:00")
    with pytest.raises(InvalidInput, match="no longer owes"):
        handle.skip_next(slot=at("01:00"))
    handle.update(end_at=at("09:00"))
    assert slots(beat.advance(hours=2)) == ["02:00"]
    assert [(skip.slot, skip.reason) for skip in handle.skipped()] == [(at("01:00"), "operator")]


def test_history_filters_and_outlives_its_schedule(beat):
    beat.inline = True
    handle = create_schedule("note", "@hourly", name="a")
    create_schedule("boom", "@hourly")
    beat.advance(hours=3)
    assert slots(handle.history(2)) == ["03:00", "02:00"]
    assert slots(list_fires(state="failed", since=at("02:00"), until=at("03:00"))) == ["02:00"]
    handle.delete()
    assert len(list(list_fires("note", "a"))) == 3
    with pytest.raises(NotFound, match="has been deleted"):
        handle.enable()


@on_sqlite
def test_a_mistyped_identity_gets_the_nearest_match(beat):
    create_schedule("note", 60, name="acme")
    for identity, words in (
        (("note", "Acme"), "Did you mean 'acme'"),
        (("note",), "named 'acme'"),
        (("notes", "acme"), "Did you mean 'note'"),
    ):
        with pytest.raises(NotFound, match=words):
            get_schedule(*identity)


@on_sqlite
def test_options_as_people_type_them(beat):
    typed = {
        "timezone": " europe/berlin",
        "overlap": "Buffer-One",
        "jitter": "2 min",
        "max_runs": "3",
    }
    handle = create_schedule(" note ", " 0  9 * * mon ", **typed)
    assert (handle.timezone, handle.overlap) == ("Europe/Berlin", "buffer_one")
    assert (handle.jitter, handle.max_runs, handle.next_slot) == (
        timedelta(minutes=2),
        3,
        at("08:00"),
    )


@on_sqlite
@pytest.mark.parametrize(
    ("when", "options", "words"),
    [
        ("0 0 31 2 *", {}, "never"),
        ("* * *", {}, r"'\* \* \*'"),
        (solar("sunset", 0, 0, nowfun=datetime.now), {}, "Declare it in beat_schedule"),
        (60, {"timezone": "Europe/Berlinn"}, "Did you mean 'Europe/Berlin'"),
        (60, {"overlaps": "skip"}, "Did you mean 'overlap'"),
        (60, {"kwargs": {}}, "Did you mean 'static_payload'"),
        (60, {"queue": "q"}, "inside options"),
        (60, {"catch_up": "some"}, "all, latest, none"),
        (60, {"static_payload": {}, "payload_factory": "a.b"}, "Keep one"),
        (60, {"payload_factory": lambda slot: {}}, "cannot be imported"),
        (60, {"payload_factory": "make"}, "dotted path"),
        (60, {"name": "n" * 256}, "Shorten it to 255"),
        (60, {"jitter": -1}, "jitter is -1"),
        (60, {"max_runs": 0}, "max_runs is 0"),
        (60, {"start_at": at("02:00"), "end_at": at("01:00")}, "Swap them"),
        (60, {"end_at": START - timedelta(days=1)}, "would never fire"),
        (60, {"owner": "code"}, "cron()"),
        (60, {"options": {"task_id": "t" * 256}}, "task_id"),
    ],
)
def test_bad_input_stores_nothing(beat, when, options, words):
    with pytest.raises(ValueError, match=words) as raised:
        create_schedule("note", when, **options)
    assert isinstance(raised.value, TaskqError)
    assert listed() == []


@on_sqlite
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"name": "b"}, "cannot be changed"),
        ({"jiter": 1}, "Did you mean 'jitter'"),
        ({"payload_factory": "a.b"}, "static_payload=None"),
        ({"when": "nonsense", "enabled": False}, "nonsense"),
    ],
)
def test_a_bad_update_changes_nothing(beat, changes, words):
    handle = create_schedule("note", 60, static_payload={"a": 1})
    before = handle.row
    with pytest.raises(InvalidInput, match=words):
        handle.update(**changes)
    assert handle.refresh().row == before
