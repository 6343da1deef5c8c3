"""`changes`, and what the commands leave in the audit trail."""

import pytest

from celery_taskq_beat import acting_as, create_schedule, list_changes


@pytest.fixture(autouse=True)
def _as_maria(monkeypatch):
    monkeypatch.delenv("SUDO_USER", raising=False)
    monkeypatch.setenv("LOGNAME", "maria")


def test_it_says_who_changed_what(taskq, beat):
    schedule = create_schedule("billing.charge", "0 9 * * MON", name="acme", args=["hunter2"])
    schedule.update("0 10 * * MON", jitter=90, end_at="2028-01-01", args=["hunter3"])
    beat.clock.advance(minutes=12)
    taskq("disable billing.charge --note 'disputed invoice'")
    assert taskq("changes billing.charge --name acme --timezone Asia/Tokyo").stdout == (
        "WHEN                  ACTION    OF\n"
        "2027-03-01 17:12 JST  disabled  billing.charge [acme]\n"
        "  by maria, through a command\n"
        "  disabled_by: operator\n"
        "  disabled_note: disputed invoice\n"
        "2027-03-01 17:00 JST  updated   billing.charge [acme]\n"
        "  by application code\n"
        "  expression: 0 9 * * MON -> 0 10 * * MON\n"
        "  end_at: 2028-01-01 09:00 JST\n"
        "  jitter: 0 s -> 1 min 30 s\n"
        "  arguments: changed\n"
        "2027-03-01 17:00 JST  created   billing.charge [acme]\n"
        "  by application code\n"
        "  expression: 0 9 * * MON\n"
        "  timezone: UTC\n"
    )
    assert taskq.json("changes --who maria") == [
        {
            "id": 3, "made_at": "2027-03-01T08:12:00+00:00", "who": "maria", "via": "command",
            "action": "disabled", "actor": "billing.charge", "name": "acme",
            "schedule_id": schedule.id, "run_key": None, "fire_id": None,
            "fields": {
                "disabled_by": [None, "operator"], "disabled_note": [None, "disputed invoice"],
            },
        }
    ]  # fmt: skip


def test_filters_and_limits(taskq, beat):
    create_schedule("billing.decline", 60)
    beat.clock.advance(hours=3)
    taskq("create billing.charge 60 --tag paid")
    fire = taskq.json("run billing.charge")["id"]
    taskq("limit billing.charge 4")
    taskq("once add billing.charge --in 1h --run-key order:1")
    taskq("once cancel order:1")
    taskq("delete --tag paid --yes")

    def actions(options):
        return [change["action"] for change in taskq.json(f"changes {options}")]

    assert actions("billing.charge --all") == [
        "deleted", "cancelled", "scheduled", "capped", "run", "created",
    ]  # fmt: skip
    assert actions("--run-key order:1") == ["cancelled", "scheduled"]
    assert actions(f"--fire {fire}") == ["run"]
    assert actions("--action Capped") == ["capped"]
    assert actions("--via python") == actions("--until '2h ago'") == ["created"]
    assert len(actions("--since '2h ago'")) == 6
    assert "These are the newest 2." in taskq.text("changes -n 2")
    assert "run_at: was 2027-03-01 12:00 UTC" in taskq.text("changes --action cancelled")
    assert taskq.text("changes --who nobody") == "No change matches."
    assert "'billing.charge'" in taskq.error("changes billing.chrage")
    assert "does not exist" in taskq.error("changes billing.decline --name typo")


def test_sync_and_imports_say_so_and_name_the_user(app, taskq, beat, tmp_path, monkeypatch):
    app.conf.beat_schedule = {"entry": {"task": "billing.charge", "schedule": 60}}
    (tmp_path / "crontab").write_text("0 9 * * 1 billing.decline\n")
    for dry_run in ("--dry-run", ""):
        assert list(list_changes()) == []
        taskq(f"sync {dry_run}")
        monkeypatch.setenv("SUDO_USER", "ana" * (not dry_run))
        taskq(f"import --from crontab crontab {dry_run}")
    assert [(c.action, c.actor, c.who, c.via) for c in list_changes()] == [
        ("created", "billing.decline", "ana", "import"),
        ("created", "billing.charge", "maria", "declaration"),
    ]


def test_a_user_with_no_name_is_recorded_by_id(taskq, beat, monkeypatch):
    monkeypatch.setattr("getpass.getuser", lambda: {}["uid not found"])
    taskq("create billing.charge 60")
    assert taskq.json("changes")[0]["who"].startswith("uid ")


def test_users_text_cannot_steer_the_terminal_or_forge_a_line(taskq, beat):
    with acting_as("eve\x1b[2J\n  by root"):
        create_schedule("billing.charge", 60, name="\x1b[1m", description="a\n  by root")
    shown = taskq("changes").stdout
    assert "\x1b" not in shown
    assert "\n  by root" not in shown
