"""The commands say what an edit, an enable or an unskip did to the slots."""

from celery_taskq_beat import get_schedule
from tests.support.manual import at, slots


def test_update_says_that_it_passes_over_a_period(taskq, beat):
    taskq("create billing.charge '0 10 * * *'")
    beat.advance_to(at("09:30"))
    said = taskq.text("update billing.charge '0 9 * * *'")
    assert "Skipped the slot of 2027-03-01 09:00" in said
    assert "run it now" in said
    assert "the schedule was changed" in taskq.text("show billing.charge")


def test_update_shows_a_second_slot_on_the_same_day(taskq, beat):
    taskq("create billing.charge '0 10 * * *'")
    beat.advance_to(at("11:00"))
    (note,) = taskq.json("update billing.charge '0 16 * * *'")["notes"]
    assert "fires again at 2027-03-01 16:00" in note
    assert taskq.json("update billing.charge '0 8 * * *'")["notes"] == []


def test_update_says_that_an_owed_slot_stays_owed(taskq, beat):
    taskq("create billing.charge '0 10 * * *'")
    beat.clock.advance(hours=3)
    assert "was owed, and still is" in taskq.text("update billing.charge '0 9 * * *'")


def test_enable_records_or_catches_up(taskq, beat):
    for name in "abc":
        taskq(f"create billing.charge '0 * * * *' --name {name} --tag {name} --disabled")
    beat.advance_to(at("10:10"))
    assert "Skipped 2 slots from 2027-03-01 09:00" in taskq.text("enable billing.charge --name a")
    taskq("enable billing.charge --name b --catch-up")
    taskq("enable --tag c --catch-up")
    assert [(task.name, task.slot) for task in beat.advance()] == [(n, at("10:00")) for n in "bc"]


def test_unskip(taskq, beat):
    taskq("create billing.charge '0 10 * * *'")
    taskq("skip billing.charge")
    assert "no longer skips Mon 2027-03-01 10:00" in taskq.text("unskip billing.charge")
    assert "no skipped slot" in taskq.error("unskip billing.charge")
    assert (slots(beat.advance(hours=3)), get_schedule("billing.charge").skipped()) == (
        ["10:00"],
        [],
    )


def test_sync_and_beat_warn_that_a_moved_declaration_owes_a_slot(app, taskq, beat, caplog):
    app.conf.beat_schedule = {"bill": {"task": "billing.charge", "schedule": "0 10 * * *"}}
    beat.advance_to(at("09:30"))
    beat.restart()
    app.conf.beat_schedule["bill"]["schedule"] = "0 9 * * *"
    (warning,) = taskq.json("sync --dry-run")["warnings"]
    assert "at 2027-03-01 09:00:00 UTC. That slot is owed" in warning
    assert slots(beat.advance()) == ["09:00"]
    assert warning in caplog.text
