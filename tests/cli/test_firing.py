from datetime import timedelta

from celery_taskq_beat import create_schedule, list_scheduled
from celery_taskq_beat.cli import firing

CHARGE = "billing.charge"


def test_run_obeys_singleton_unless_forced_and_an_idempotency_key(taskq, beat, solo):
    owed = create_schedule(solo, "0 0 * * *").next_slot
    first = taskq.json("run solo --idempotency-key once")
    assert [fired.id for fired in beat.advance(1)] == [first["id"]]
    assert "Nothing was sent" in taskq.text("run solo --idempotency-key once")
    assert taskq.error("run solo").endswith("or add --force.")
    taskq("run solo --force")
    assert len(beat.tick()) == 1
    assert taskq.json("show solo")["next_slot"] == owed.isoformat()


def test_history_filters_and_resend(taskq, beat):
    beat.inline = True
    create_schedule("billing.decline", "0 * * * *", timezone="Asia/Tokyo")
    create_schedule(CHARGE, "*/5 * * * *", tags=["eu"])
    beat.advance(hours=2)
    assert "the newest 20" in taskq("history").stderr
    assert len(taskq.json("history --all")) == 26
    assert len(taskq.json("history --tag eu --since '20m ago' --until '2027-03-01 09:50'")) == 2
    failed = taskq.text("history --state failed -n 1")
    assert "2027-03-01 19:00 JST failed billing.decline" in failed
    assert "card declined" in failed
    old = taskq.json("history billing.decline")[0]
    new = taskq.json(f"resend {old['id']}")
    assert (new["slot"], [fired.id for fired in beat.tick()]) == (old["slot"], [new["id"]])
    assert f"Resent as {new['id']}" in taskq.text("history")
    assert "was resent" in taskq.error(f"resend {old['id']}")
    assert "There is no fire" in taskq.error("resend nonsense")


def test_backfill_reads_whole_days_in_the_schedules_zone(taskq, beat):
    create_schedule(CHARGE, "0 9 * * *", timezone="Asia/Tokyo")
    assert taskq.json(f"backfill {CHARGE} 2027-02-26 today --dry-run")["slots"] == 4
    assert beat.advance(1) == []
    assert "2 slots" in taskq.text(f"backfill {CHARGE} 2027-02-26 2027-02-27")
    assert [f"{fired.slot:%d %H}" for fired in beat.advance(1)] == ["26 00", "27 00"]
    assert "future" in taskq.error(f"backfill {CHARGE} 2027-02-26 tomorrow")
    taskq(f"backfill {CHARGE} 2027-02-26", exits=2)


def test_a_huge_backfill_asks_first_and_is_followed_to_its_end(taskq, beat, monkeypatch):
    fired = []
    monkeypatch.setattr(firing, "sleep", lambda seconds: fired.extend(beat.advance(seconds)))
    monkeypatch.setattr("celery_taskq_beat.cli.support._PROGRESS_EVERY", 0)
    handle = create_schedule(CHARGE, "* * * * *")
    beat.tick()
    line = f"backfill {CHARGE} 2027-02-01 2027-02-01"
    assert "Fire 1,440 slots" in taskq.text(line, input="n", exits=1)
    assert handle.pending_backfills() == []
    assert "Slots fired: 1,440 of 1,440" in taskq(line, input="y").stderr
    assert len({each.slot for each in fired}) == 1440


def test_a_backfill_is_not_awaited_with_no_beat_and_can_be_cancelled(taskq, beat):
    create_schedule(CHARGE, "* * * * *")
    assert "No beat is alive" in taskq.text(f"backfill {CHARGE} 2027-02-01 2027-02-02 --yes")
    assert "2,880 slots left" in taskq.text(f"show {CHARGE}")
    assert taskq.json(f"backfill {CHARGE} --cancel") == {"cancelled": 1}
    assert beat.advance(1) == []


def test_a_one_off_is_added_moved_listed_and_fired(app, taskq, beat):
    app.conf.timezone = "Europe/Berlin"
    assert "zone Europe/Berlin" in taskq.text(f"once add {CHARGE} --at '2 March 2027 9am' --key k")
    assert "2027-03-02 09:00 CET k billing.charge" in taskq.text("once list")
    moved = taskq.json(
        f"""once add {CHARGE} --in 2h --key k --payload '{{"queue": 1}}' --queue q"""
    )
    assert (moved["replaced"], moved["run_at"]) == (True, "2027-03-01T10:00:00+00:00")
    assert taskq.json("once list --before '2027-03-01 11:00'") == []
    [fired] = beat.advance(hours=2)
    assert (fired.kwargs, fired.options["queue"]) == ({"queue": 1}, "q")
    assert taskq.json("history --run-key k")[0]["task_id"] == moved["task_id"]
    assert "nothing was cancelled" in taskq.error("once cancel k")


def test_a_one_off_is_cancelled_or_refused(taskq, beat):
    taskq("once add other.service --remote --in 1h --key k")
    taskq("once cancel k")
    assert "occurs twice" in taskq.error(
        f"once add {CHARGE} --at '2027-11-07 01:30' --timezone America/Chicago"
    )
    taskq(f"once add {CHARGE}", exits=2)
    taskq(f"once add {CHARGE} --in 1h --at now", exits=2)
    assert list(list_scheduled()) == []


def test_a_past_time_and_a_taken_idempotency_key_are_pointed_out(taskq, beat):
    line = f"once add {CHARGE} --at '1h ago' --idempotency-key i"
    assert "has passed" in taskq.text(line)
    [fired] = beat.tick()
    assert fired.slot == beat.now - timedelta(hours=1)
    assert f"Nothing was stored: task {fired.task_id}" in taskq.text(line)


def test_limit(taskq, beat):
    create_schedule(CHARGE, 60)
    assert "has no cap" in taskq.text(f"limit {CHARGE}")
    taskq(f"limit {CHARGE} 0")
    assert taskq.json(f"limit {CHARGE}") == {"actor": CHARGE, "stored": 0, "declared": None}
    assert beat.advance(60) == []
    assert "whole number" in taskq.error(f"limit {CHARGE} many")
    taskq(f"limit {CHARGE} --clear")
    assert len(beat.advance(60)) == 1
    assert taskq.json("limit other.service 3 --remote")["stored"] == 3
