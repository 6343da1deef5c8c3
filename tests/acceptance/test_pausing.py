"""A pause and a resume by command, with real beats and a real worker."""

from datetime import UTC, datetime

from sqlalchemy import select

from celery_taskq_beat import create_schedule, list_fires, schedule_once
from celery_taskq_beat.store import pauses, tables
from tests.support.databases import execute
from tests.support.marks import on_postgresql, on_redis
from tests.support.project import BEAT_READY
from tests.support.waiting import wait_until


@on_postgresql
@on_redis
def test_a_monthly_slot_in_a_pause_runs_once_with_three_beats(app, project, broker, migrated_url):
    settings = {**broker.settings, "taskq_url": migrated_url}
    project.write(**settings)
    app.conf.update(settings)
    beats = [project.beat(wait=False) for _ in range(3)]
    project.worker()
    for beat in beats:
        beat.wait_for_log(BEAT_READY)

    assert "note is paused" in project.taskq("pause", "note").stdout
    note = app.signature("note")
    slot = datetime.fromtimestamp(int(datetime.now(UTC).timestamp()) + 5, UTC)
    create_schedule(note, f"{slot.minute} {slot.hour} {slot.day} * * {slot.second}")
    schedule_once(note, run_in=0)
    for table in (tables.schedules, tables.once):
        parked = select(table.c.id).where(table.c.due_at > pauses.PARKED)
        wait_until(lambda parked=parked: execute(migrated_url, parked), "a beat to meet the row")
    assert list(list_fires()) == []

    project.taskq("resume", "note")
    wait_until(lambda: len(list(list_fires(state="succeeded"))) == 2, "both to run")
    assert [fire.slot for fire in list_fires(source="schedule")] == [slot]
    assert len(project.runs()) == 2
    assert not [beat.log for beat in beats if "Traceback" in beat.log]
