"""Calendars, `roll` and `run_at_start` in the commands."""

import re

from celery_taskq_beat import get_schedule
from celery_taskq_beat.testing import ManualBeat

CLOSED = "--exclude '* * * * sat,sun' --exclude 'Holidays: de by'"
WORDS = "except on Saturday and Sunday and on DE-BY holidays, rolled to the next open day"


def test_next(taskq):
    output = taskq.text(f"next '0 9 1 * *' {CLOSED} --roll next --after 2027-09-15 -n 3")
    assert re.findall(r"(2027-\d\d-\d\d) 09", output) == ["2027-10-01", "2027-11-02", "2027-12-01"]
    assert WORDS in output
    late = taskq.text("next @yearly --exclude holidays:US --after 2099-06-01 --roll next")
    assert "does not cover 2101" in late
    assert "Did you mean 'holidays:NYSE'" in taskq.error("next @daily --exclude holidays:nysee")


def test_create_show_and_update(taskq, beat):
    assert WORDS in taskq.text(
        f"create billing.charge '0 9 1 * *' {CLOSED} --roll next --run-at-start"
    )
    shown = taskq.text("show billing.charge")
    assert WORDS in shown and re.search("Run at start:? yes", shown)
    assert WORDS in taskq.json("list")[0]["words"]
    assert taskq.json("update billing.charge --jitter 1")["run_at_start"] is True
    assert taskq.json("update billing.charge --no-run-at-start")["run_at_start"] is False
    assert "no whole day" in taskq.error("update billing.charge --clear exclude")
    assert taskq.json("update billing.charge --clear exclude --clear roll")["roll"] == "none"


def test_export_and_import(app, taskq, tmp_path):
    with ManualBeat(app, start="2027-04-15"):
        taskq(f"create billing.charge '0 9 1 * *' {CLOSED} --roll next --run-at-start")
        (tmp_path / "all.json").write_text(taskq("export").stdout)
    with ManualBeat(app, start="2027-04-16"):
        taskq(f"import --from json {tmp_path}/all.json")
        handle = get_schedule("billing.charge", app=app)
        assert (handle.roll, handle.run_at_start) == ("next", True)
        assert (handle.exclude[1], f"{handle.next_slot:%F}") == ("holidays:DE-BY", "2027-05-03")
