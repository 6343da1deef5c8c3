"""Export, and the import of what it wrote."""

import base64
import json
import tracemalloc
from contextlib import contextmanager
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import pytest
from celery.beat import BeatLazyFunc
from celery.schedules import crontab, schedule, solar
from cryptography.fernet import Fernet
from kombu import Queue

from celery_taskq_beat import (
    OneOff,
    create_schedule,
    debounce,
    list_changes,
    list_pauses,
    list_scheduled,
    pause,
    resume,
    schedule_many,
    schedule_once,
)
from celery_taskq_beat.api.maintenance import set_limit
from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.importers.exporting import export
from celery_taskq_beat.importers.run import import_from
from celery_taskq_beat.testing import ManualBeat
from tests.importers.support import NOW, at, by_name, exported, load, outcomes, reasons

KEY, OTHER_KEY = Fernet.generate_key().decode(), Fernet.generate_key().decode()


def document(**sections):
    return {"format": "celery-taskq-beat", "version": 1, **sections}


def records(text):
    """Databases sort text differently."""
    return sorted(line.rstrip(",") for line in text.splitlines())


def fill(app, beat):
    """A store that has been in use for an hour."""
    note = app.tasks["note"]
    app.conf.beat_schedule = {
        "declared": {"task": "note", "schedule": 2400},
        "declared, off": {"task": "note", "schedule": 60},
        "dawn": {"task": "note", "schedule": solar("sunrise", 48.85, 2.35)},
        "lazy": {"task": "note", "schedule": 3000, "args": [BeatLazyFunc(int)]},
    }
    beat.tick()
    by_name(app)["declared, off"].disable(note="Ask Zoë.")
    for name, (when, options) in {
        "plain": ("H * * * *", {"args": [1, "é"], "options": {"queue": "slow"}, "tags": ["a"]}),
        "both days": (crontab(0, 22, "6", "1-7"), {"timezone": "Europe/Paris"}),
        "relative": (schedule(5400, relative=True), {"description": "two\nlines"}),
        "rule": ("FREQ=HOURLY;INTERVAL=2", {"exclude": ["2031-04-16"], "end_at": at(days=9)}),
        "jittered": (1000, {"jitter": 300, "max_runs": 5, "catch_up": "none"}),
        "spent": (60, {"max_runs": 1}),
        "failing": (3590, {"payload_factory": "absent.factory"}),
        "rich": (900, {"args": [(1, 2), Decimal(3), NOW], "options": {"queue": Queue("q")}}),
    }.items():
        create_schedule(note, when, name=name, **options)
    by_name(app)["rule"].skip_next()
    schedule_once(note, run_at=at(minutes=1), idempotency_key="paid")
    schedule_once(note, 7, run_at=at(hours=2), run_key="later", tags=["b"], priority=3)
    schedule_once(note.s(1) | note.s(2), run_at=at(hours=3), run_key="chain")
    set_limit(app.tasks["bill"], 0)
    beat.advance(hours=1)


def fires_of(beat):
    fired = beat.advance(hours=4)
    return sorted(
        (f.slot, f.sent_at, f.name or f.task_id, repr((f.args, f.options))) for f in fired
    )


@contextmanager
def store_with(app, *keys):
    app.conf.taskq_encryption_keys = list(keys)
    with ManualBeat(app, start=NOW) as beat:
        yield beat


@pytest.mark.parametrize(
    ("store_kind", "beat_came_first"),
    [("sqlite", False), ("sqlite", True), ("postgresql", False), ("mysql", True)],
)
def test_another_store_goes_on_exactly_as_this_one(app, migrated_url, beat_came_first):
    with ManualBeat(app, start=NOW) as old:
        fill(app, old)
        text, expected = exported(app), fires_of(old)
    assert [len(json.loads(text)[part]) for part in ("one_offs", "caps", "keys")] == [2, 1, 1]
    with ManualBeat(app, start=at(hours=1), url=migrated_url) as new:
        if beat_came_first:
            new.tick()
        assert load(app, text).notes == []
        assert records(exported(app)) == records(text)
        assert schedule_once("note", run_in=1, idempotency_key="paid", app=app).was_existing
        assert len(expected) > 25
        assert fires_of(new) == expected

        by_name(app)["plain"].disable()
        since = exported(app)
        report = load(app, text)
        assert exported(app) == since
        assert outcomes(report)["plain"] == "kept"
        assert outcomes(report)["later"] == "obsolete"


def test_a_later_export_brings_a_waiting_copy_up_to_date(app):
    with ManualBeat(app, start=NOW) as old:
        fill(app, old)
        first = exported(app)
        old.advance(minutes=30)
        by_name(app)["plain"].update(when="5 4 * * *")
        by_name(app)["rich"].disable()
        by_name(app)["rule"].skip_next()
        schedule_once("note", run_at=at(hours=4), run_key="later", app=app)
        second, expected = exported(app), fires_of(old)
    with ManualBeat(app, start=at(minutes=90)) as new:
        load(app, first)
        assert load(app, second).notes == []
        assert fires_of(new) == expected


@pytest.mark.parametrize(("days", "outcome"), [(1, "obsolete"), (30, "left out")])
def test_a_backup_does_not_refire_in_the_store_that_it_came_from(app, beat, days, outcome):
    create_schedule("note", timedelta(days=1), app=app)
    schedule_once("note", run_at=at(hours=1), run_key="once", app=app)
    beat.tick()
    backup = exported(app)
    assert len(beat.advance(days=days)) == days + 1
    assert outcomes(load(app, backup)) == {"once": outcome}
    assert beat.tick() == []


def test_encrypted_arguments_stay_so_unless_asked(app):
    with store_with(app, KEY):
        create_schedule("note", 60, args=["hunter2"], app=app)
        schedule_once("note", ("hunter2",), run_in=60, app=app)
        sealed, bare = exported(app), exported(app, decrypt=True)
    rows = [*json.loads(sealed)["schedules"], *json.loads(sealed)["one_offs"]]
    assert "hunter2" not in sealed + str([base64.b64decode(each["payload"]) for each in rows])
    assert json.loads(bare)["schedules"][0]["args"] == ["hunter2"]

    for text, keys in ((sealed, [OTHER_KEY, KEY]), (bare, [OTHER_KEY]), (bare, [])):
        with store_with(app, *keys) as beat:
            load(app, text)
            assert (b"hunter2" in by_name(app)[""].row.payload) == (not keys)
            assert {outcome for _, outcome in load(app, text).counts} == {"unchanged"}
            assert {tuple(f.args) for f in beat.advance(60)} == {("hunter2",), (("hunter2",),)}
    with store_with(app, OTHER_KEY):
        assert ["decrypts" in note.reason for note in load(app, sealed).left_out] == [True, True]


def test_export_holds_one_page_at_a_time(app, beat):
    def peak_after_adding(count):
        schedule_many([OneOff("note", [n], run_at=at(days=1)) for n in range(count)], app=app)
        with open("export.json", "w") as output:
            tracemalloc.start()
            export(output, app=app)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return peak

    assert 1.3 * peak_after_adding(2000) > peak_after_adding(3000)
    assert len(json.loads(Path("export.json").read_text())["one_offs"]) == 5000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_written_by_hand_needs_few_fields(app, beat, encoding):
    written = document(
        schedules=[{"actor": "note", "expression": "0 9 * * *", "name": "é", "kwargs": {"a": 1}}],
        caps=[{"actor": "bill", "max_pending": 3.0}],
        version=1.0,
        one_offs=[{"actor": "note", "run_key": "k", "run_at": "2031-04-15 15:00+02:00"}],
    )
    text = json.dumps(written, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    Path("by-hand.json").write_bytes(text.encode(encoding))
    assert import_from("JSON", "by-hand.json", app=app).notes == []
    fired = [(fire.name, fire.slot, fire.kwargs) for fire in beat.advance(hours=12)]
    assert fired == [(None, at(minutes=40), {}), ("é", at(hours=11, minutes=40), {"a": 1})]


def test_edits_to_the_file_decide_the_next_fire(app):
    with ManualBeat(app, start=NOW):
        create_schedule("note", "0 0 1 1 *", timezone="UTC", app=app)
        schedule_once("note", run_at=at(days=1), app=app)
        edited = json.loads(exported(app))
    edited["schedules"][0]["expression"] = "0 13 * * *"
    edited["one_offs"][0]["run_at"] = at(hours=1).isoformat()
    with ManualBeat(app, start=NOW) as beat:
        load(app, edited)
        assert [fire.slot for fire in beat.advance(hours=2)] == [at(minutes=40), at(hours=1)]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"timezon": "UTC"}, "Did you mean 'timezone'"),
        ({"expression": None}, "has no expression"),
        ({"expression": "0 0 31 2 *"}, "never"),
        ({"kind": "rrule"}, "of the kind interval"),
        ({"kind": "local"}, "Only code"),
        ({"next_slot": "01/02/2031"}, "not an instant"),
        ({"args": "text"}, "Give a list"),
        ({"args": 0}, "Give a list"),
        ({"payload": "!"}, "Base64"),
        ({"payload": "AAAA"}, "damaged"),
        ({"run_count": -1}, "whole number"),
        ({"name": "good"}, "An earlier record"),
    ],
)
def test_a_bad_record_is_listed(app, beat, fields, reason):
    good = {"actor": "note", "name": "good", "expression": "60"}
    report = load(app, document(schedules=[good, good | {"name": "bad"} | fields]))
    [given] = reasons(report).values()
    assert given.startswith("Record 2 of schedules") and reason in given
    assert list(by_name(app)) == ["good"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-20], "not whole, valid JSON"),
        (lambda text: "", "is empty"),
        (lambda text: f"[{text}]", "not an export"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer release"),
        (lambda text: text.replace('"one_offs"', '"oneoffs"'), "Did you mean 'one_offs'"),
        (lambda text: text.replace('"caps"', '"one_offs"'), "'one_offs' is given twice"),
    ],
)
def test_a_bad_file_stores_nothing(app, beat, damage, message):
    one_off = {"actor": "note", "run_key": "k", "run_at": "2031-05-01"}
    with pytest.raises(InvalidInput, match=message):
        load(app, damage(json.dumps(document(one_offs=[one_off], caps=[]))))
    assert list(list_scheduled(app=app)) == []


def test_a_large_import_shows_progress_and_an_interrupted_one_stores_nothing(app, beat):
    schedules = [{"actor": "note", "name": str(n), "expression": "60"} for n in range(1500)]
    steps = []

    def interrupt_at_the_end(*step):
        steps.append(step[:2])
        if step == ("Storing", 1500, 1500):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load(app, document(schedules=schedules), on_progress=interrupt_at_the_end)
    assert steps == [(step, done) for step in ("Checking", "Storing") for done in (1000, 1500)]
    assert by_name(app) == {}


def test_a_mistyped_source_is_refused(app):
    with pytest.raises(InvalidInput, match="Did you mean 'django-celery-beat'"):
        import_from("django_celerybeat", app=app)


def test_an_actor_is_trimmed_and_a_mistyped_one_is_pointed_out(app, beat):
    report = load(
        app,
        document(
            schedules=[{"actor": " note ", "expression": "@hourly"}],
            one_offs=[{"actor": "note\u00a0", "run_key": "k", "run_at": NOW.isoformat()}],
            caps=[{"actor": "Note", "max_pending": 5}],
        ),
    )
    assert report.warnings == [
        "The app has no task 'Note'; it is sent by name. Did you mean 'note'?"
    ]
    assert [task.actor for task in beat.advance(hours=1)] == ["note", "note"]


def test_a_document_in_a_windows_code_page_names_the_mend(app, beat):
    Path("export.json").write_bytes('{"format": "café"}'.encode("cp1252"))
    with pytest.raises(InvalidInput, match="Save it as UTF-8"):
        import_from("json", "export.json", app=app)


def test_pauses_hold_in_the_other_store_until_they_are_resumed_there(app, migrated_url):
    with ManualBeat(app, start=NOW):
        schedule_once("note", run_in=60, app=app)
        pause(until=at(minutes=30), app=app)
        held = pause("note", note="Ask Zoë.", app=app)
        text = exported(app)
    with ManualBeat(app, start=at(hours=1), url=migrated_url) as new:
        assert load(app, text, dry_run=True).counts["pause", "created"] == 1
        assert list_pauses(app=app) == []
        report = load(app, text)
        assert report.counts["pause", "obsolete"] == 1
        assert "a pause of note" in report.warnings[-1]
        assert (list_pauses(app=app), new.advance(60)) == ([held], [])
        assert [change.via for change in list_changes(action="paused", app=app)] == ["import"]
        assert load(app, text).counts["pause", "unchanged"] == 1
        resume("note", app=app)
        assert load(app, text).counts["pause", "kept"] == 1
        assert [fire.actor for fire in new.advance(1)] == ["note"]


def test_a_debounce_keeps_its_deadline_in_the_other_store(app, migrated_url):
    def call():
        return debounce(app.tasks["note"].s(), run_key="k", wait=600, max_wait=900)

    with ManualBeat(app, start=NOW):
        call()
        text = exported(app)
    with ManualBeat(app, start=at(minutes=8), url=migrated_url):
        load(app, text)
        assert call().run_at == at(minutes=15)
