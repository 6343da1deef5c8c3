import pytest

from celery_taskq_beat import create_schedule, get_schedule, resend, set_limit
from celery_taskq_beat.reports.health import status
from celery_taskq_beat.reports.why_not import why_not
from celery_taskq_beat.testing import ManualBeat
from tests.support.databases import execute
from tests.support.marks import on_sqlite

CHARGE = "billing.charge"


def why(handle):
    return why_not(handle.refresh())


@pytest.mark.parametrize(
    ("when", "options", "words"),
    [
        (60, {"enabled": False}, "Disabled by an operator."),
        (60, {"max_runs": 2}, "Finished: it has had its 2 runs"),
        (
            60,
            {"end_at": "2027-03-01T08:02Z", "timezone": "Asia/Tokyo"},
            "end, 2027-03-01 17:02 JST",
        ),
        (60, {"payload_factory": "no.such"}, "Disabled after 3 failures in a row: The payload"),
        ("4 8 * * *", {"payload_factory": "no.such"}, "has failed 2 times, and the next try is in"),
        (60, {"overlap": "buffer_one"}, "is held until the previous fire ends"),
        (60, {"overlap": "skip"}, "slot of 2027-03-01 08:05 UTC: the previous fire was unfinished"),
        (180, {}, "was sent 2 min ago, and no worker has reported picking it up"),
    ],
)
def test_after_five_minutes_with_no_worker(taskq, beat, when, options, words):
    create_schedule(CHARGE, when, **options)
    beat.advance(minutes=5)
    assert words in taskq.json(f"show {CHARGE}")["why_not"]
    assert words in taskq.text(f"show {CHARGE}")


def test_nothing_is_said_once_all_is_well_again(beat_on_each):
    beat_on_each.inline = True
    handle = create_schedule(CHARGE, 60)
    assert "No beat is alive" in why(handle)
    set_limit(CHARGE, 0)
    beat_on_each.advance(60)
    assert "cap of 0" in why(handle)
    set_limit(CHARGE, None)
    assert "had reached its cap" in why(handle)
    beat_on_each.advance(60)
    assert why(handle) is None


def test_slots_missed_while_beat_was_down(beat):
    handle = create_schedule(CHARGE, "0 * * * *", catch_up="none")
    beat.clock.advance(hours=3, minutes=30)
    beat.tick()
    assert why(handle).startswith("Skipped 3 slots from 2027-03-01 09:00 UTC on: no beat")


@on_sqlite
def test_a_failed_or_lost_fire(beat_on_each, migrated_url):
    handle = create_schedule("billing.decline", 60)
    [fired] = beat_on_each.advance(60)
    beat_on_each.run(fired)
    assert "08:01 UTC, failed: ValueError: card declined." in why(handle)
    execute(migrated_url, "UPDATE taskq_fires SET state = 'lost'")
    assert "was lost" in why(handle)
    assert status().lost_fires
    resend(fired.id)
    assert why(handle) is None
    assert not status().lost_fires


@on_sqlite
def test_a_fire_that_waits_for_its_eta_is_not_blamed_on_workers(beat_on_each, migrated_url):
    handle = create_schedule(CHARGE, 3600, options={"countdown": 600})
    beat_on_each.advance(minutes=65)
    execute(migrated_url, "UPDATE taskq_fires SET seen_at = '2027-03-01 09:10:00.000000'")
    assert (why(handle), status().warnings) == (None, ())
    beat_on_each.advance(minutes=7)
    assert "no worker has reported" in why(handle)


@on_sqlite
def test_a_deferred_slot(beat_on_each, migrated_url):
    handle = create_schedule(CHARGE, 3600)
    beat_on_each.tick()
    deferred = "due_at = '2027-03-01 07:00:00.000000', deferred_at = '2027-03-01 08:00:00.000000'"
    execute(migrated_url, f"UPDATE taskq_schedules SET {deferred}")
    assert "is deferred" in why(handle)
    assert not status().problems
    assert status().waiting.deferred_schedules


@on_sqlite
def test_a_row_whose_timing_cannot_be_read_is_still_shown(taskq, beat_on_each, migrated_url):
    create_schedule(CHARGE, "* * * * *")
    execute(migrated_url, "UPDATE taskq_schedules SET expression = 'rubbish', timezone = 'Mars'")
    beat_on_each.advance(61)
    assert "timing cannot be read" in taskq.text(f"show {CHARGE}")
    assert "not a valid schedule" in taskq.text("list")


@on_sqlite
def test_an_error_that_took_no_strike_is_not_counted_as_failures(taskq, beat_on_each, migrated_url):
    create_schedule(CHARGE, 60, payload_factory="no.such")
    beat_on_each.advance(60)
    assert "Failures 1 in a row Last error" in taskq.text(f"show {CHARGE}")
    execute(migrated_url, "UPDATE taskq_schedules SET consecutive_failures = 0")  # as if set aside
    assert "Runs 0 Last error" in taskq.text(f"show {CHARGE}")


def test_disabled_in_code_and_retired(app, beat):
    app.conf.beat_schedule = {"a": {"task": CHARGE, "schedule": 60, "enabled": False}}
    beat.tick()
    handle = get_schedule(CHARGE, "a")
    assert "enabled=False" in why(handle)
    app.conf.beat_schedule = {}
    beat.restart()
    beat.tick()
    assert why(handle).startswith("Retired")


@on_sqlite
def test_a_declaration_that_no_live_beat_shares(app, beat_on_each, migrated_url):
    beat_on_each.tick()
    app.conf.beat_schedule = {"new": {"task": CHARGE, "schedule": 60}}
    with ManualBeat(app, url=migrated_url, clock=beat_on_each.clock) as newer:
        newer.tick()
        newer.restart()
        newer.clock.advance(minutes=5)
        execute(migrated_url, "UPDATE taskq_beats SET seen_at = '2027-03-01 08:05:00.000000'")
        reason = why(get_schedule(CHARGE, "new"))
    assert "4 min overdue. No live beat shares its declaration" in reason
