"""What edits, skips and disables left on a schedule moves to another store with it."""

import json
from contextlib import closing
from datetime import datetime, timedelta, timezone

import pytest

from celery_taskq_beat import create_schedule, get_schedule
from celery_taskq_beat.testing import ManualBeat
from tests.importers.support import exported, load, reasons
from tests.support.manual import START, at, slots
from tests.support.zone_rules import MEXICO_AFTER, MEXICO_BEFORE, ZoneRules


@pytest.fixture
def note(app):
    return app.tasks["note"]


def test_owed_skipped_and_disabled_slots_survive(app, note, migrated_url):
    with ManualBeat(app, start=START) as beat:
        edited, skipped, off = (
            create_schedule(note, "0 * * * *", name=name, catch_up_window="1d", timezone="UTC")
            for name in ("edited", "skipped", "off")
        )
        off.disable()
        for _ in range(3):
            skipped.skip_next()
        beat.clock.advance(hours=2, minutes=10)
        edited.update("45 3 * * *")
        skipped.update("0,30 2,3 * * *")
        text, now = exported(app), beat.now
    with ManualBeat(app, url=migrated_url, start=now) as beat:
        load(app, text)
        assert sorted(exported(app).replace(",\n", "\n").split("\n")) == sorted(
            text.replace(",\n", "\n").split("\n")
        )
        get_schedule(note, "off").enable(catch_up=True)
        fired = beat.advance_to(at("03:50"))
    assert {
        name: slots(t for t in fired if t.name == name) for name in ("edited", "skipped", "off")
    } == {
        "edited": ["01:00", "02:00", "03:45"],
        "skipped": ["02:30", "03:30"],
        "off": ["01:00", "02:00", "03:00"],
    }


def test_an_owed_slot_keeps_its_wall_time_under_other_zone_rules(app, note, tmp_path):
    zone = "America/Mexico_City"
    with closing(ZoneRules(tmp_path / "zones")) as rules:
        rules.set(zone, MEXICO_BEFORE)
        with ManualBeat(app, start=START):
            create_schedule(note, "0 9 1 5 *", timezone=zone)
            text = exported(app)
        rules.set(zone, MEXICO_AFTER)
        with ManualBeat(app, start="2027-05-02T00:00:00Z") as beat:
            load(app, text)
            assert slots(beat.advance()) == ["15:00"]


@pytest.mark.parametrize("hours", [0, -5, 5.5])
@pytest.mark.parametrize("when", ["0 9 * * *", "0 * * * *"])
def test_times_that_a_tool_has_put_in_one_offset_owe_the_same_slot(app, note, when, hours):
    with ManualBeat(app, start=START):
        create_schedule(note, when, timezone="Europe/Paris")
        document = json.loads(exported(app))
    (record,) = document["schedules"]
    slot = datetime.fromisoformat(record["next_slot"]).astimezone(timezone(timedelta(hours=hours)))
    document["schedules"] = [record | dict.fromkeys(("next_slot", "local_slot"), slot.isoformat())]
    with ManualBeat(app, start=START):
        load(app, json.dumps(document))
        assert json.loads(exported(app))["schedules"] == [record]


def test_a_damaged_carry_leaves_its_record_out(app):
    records = [
        {"actor": "note", "name": name, "expression": "0 9 * * *", name: value}
        for name, value in (("carry", "owed=soon"), ("local_slot", "nine"))
    ]
    with ManualBeat(app, start=START):
        document = {"format": "celery-taskq-beat", "version": 1, "schedules": records}
        found = reasons(load(app, json.dumps(document)))
    assert "carry 'owed=soon' cannot be read" in found["carry"]
    assert "local_slot" in found["local_slot"]
