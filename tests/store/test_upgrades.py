"""Stores that earlier releases wrote, and their beats running beside this one's."""

import json
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import pytest
from sqlalchemy import column, select, table

from celery_taskq_beat import create_schedule, get_schedule, list_schedules
from celery_taskq_beat.store import schema, tables
from celery_taskq_beat.store.columns import Instant, Payload
from celery_taskq_beat.store.tables import schedules
from celery_taskq_beat.testing import ManualBeat
from tests.store.released import record
from tests.support.databases import opened
from tests.support.manual import START, at, run_sql, slots
from tests.support.marks import on_sqlite

RELEASED = Path(record.__file__).parent
_READERS = {Instant: datetime.fromisoformat, Payload: bytes.fromhex}


def restore(url, revision, monkeypatch):
    """Gives the store the tables of that revision, and the rows that its release wrote."""
    recorded = json.loads((RELEASED / f"{revision}.json").read_text())
    with opened(url) as database:
        with monkeypatch.context() as release:
            release.setattr(schema, "HEAD", revision)
            schema.migrate(database)
        with database.connect() as link:
            for name in record.TABLES:
                today = getattr(tables, name)
                for row in recorded[name]:
                    del row["id"]  # They count from 1, as they did.
                    types = {field: today.c[field].type for field in row}
                    for field, value in row.items():
                        if value and (read := _READERS.get(type(types[field]))):
                            row[field] = read(value)
                    then = table(today.name, *map(column, types, types.values()))
                    link.execute(then.insert().values(row))
    return recorded


@pytest.mark.parametrize("revision", ["0001", "0003"])
def test_a_released_store_goes_on_as_its_release_would_have(app, store_url, revision, monkeypatch):
    recorded = restore(store_url, revision, monkeypatch)
    record.prepare(app)
    with ManualBeat(app, url=store_url, start=record.UPGRADE) as beat:
        owed = {handle.name: handle.next_slot for handle in list_schedules()}
        assert {name: slot and slot.isoformat() for name, slot in owed.items()} == {
            row["name"]: row["next_slot"] and row["next_slot"].isoformat()
            for row in recorded["schedules"]
        }
        assert record.in_words(beat.advance_to(record.END)) == recorded["fired"]


@on_sqlite
def test_a_skip_and_a_disable_from_an_earlier_release_count(app, store_url, monkeypatch):
    restore(store_url, "0003", monkeypatch)
    record.prepare(app)
    with ManualBeat(app, url=store_url, start=record.UPGRADE) as beat:
        skipped = get_schedule("note", "skipped").disable().enable().update("0 12,15 * * *")
        assert skipped.next_slots(2) == [at("14:00", day=27), at("10:00", day=28)]
        assert (skipped.unskip(), skipped.next_slot) == (at("11:00", day=27),) * 2
        beat.clock.advance(days=2)
        (skip,) = get_schedule("note", "off").enable().skipped()
        assert (skip.reason, skip.slot, skip.slots) == ("disabled", at("12:00", day=27), 2)


@contextmanager
def as_an_earlier_release(app):
    """It neither reads nor writes the later columns."""
    ((local_slot, carry),) = run_sql(app, select(schedules.c.local_slot, schedules.c.carry))
    run_sql(app, schedules.update().values(local_slot=None, carry=None))
    yield
    run_sql(app, schedules.update().values(local_slot=local_slot, carry=carry))


@pytest.fixture
def beat(app, migrated_url):
    app.task(name="note", shared=False)(record.note)
    app.conf.result_expires = None
    with ManualBeat(app, url=migrated_url, start=START) as beat:
        yield beat


@on_sqlite
def test_an_earlier_beat_may_move_a_schedule_on(app, beat):
    handle = create_schedule("note", "0 9,10 * * *", timezone="Europe/Berlin")
    beat.clock.advance(hours=8, minutes=30)
    handle.update("0 12,13,14 * * *")
    with as_an_earlier_release(app):
        fired = beat.advance_to(at("11:30"))
    handle.update("0 9-15 * * *")
    fired += beat.advance_to(at("23:00"))
    assert slots(fired) == ["08:00", "11:00", "12:00", "13:00", "14:00"]


@on_sqlite
def test_catching_up_repeats_nothing_that_an_earlier_release_ran(app, beat):
    handle = create_schedule("note", "0 * * * *", catch_up_window="1d").disable()
    with as_an_earlier_release(app):
        handle.enable()
        fired = beat.advance_to(at("02:30"))
        handle.disable()
    beat.advance_to(at("04:30"))
    handle.enable(catch_up=True)
    assert slots(fired + beat.advance()) == ["01:00", "02:00", "03:00", "04:00"]
