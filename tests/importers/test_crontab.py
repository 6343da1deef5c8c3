"""Crontab files."""

from pathlib import Path

import pytest

from celery_taskq_beat.errors import InvalidInput
from celery_taskq_beat.importers.run import import_from
from tests.importers.support import by_name, exported, outcomes, reasons

SAMPLE = """\
# Nightly café report
MAILTO=ops
0 9 * * * note
CRON_TZ=America/New_York
30 6 1 * mon note  # the 1st, and Mondays
0 0 */2 * fri note
CRON_TZ=
@monthly note
"""


def import_text(app, text, encoding="utf-8"):
    Path("crontab").write_bytes(text.encode(encoding))
    return import_from("crontab", "crontab", app=app)


@pytest.mark.parametrize(
    "text",
    [
        SAMPLE,
        "\ufeff" + SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("\n", " \r\r  ").replace(" ", "\t"),
        SAMPLE.replace(" ", "\xa0").rstrip(),
        SAMPLE.replace("CRON_TZ=America/New_York", 'cron_tz = "america/new_york"'),
        SAMPLE.replace("mon ", "MON ").replace("@monthly", "@Monthly"),
    ],
)
def test_lines_fire_as_cron_would_run_them(app, beat, text):
    report = import_text(app, text)
    slots = {
        name: [f"{slot:%m-%d %H:%M}" for slot in handle.next_slots(3)]
        for name, handle in by_name(app).items()
    }
    assert slots == {
        "0 9 * * *": ["04-16 00:00", "04-17 00:00", "04-18 00:00"],
        "30 6 1 * MON America/New_York": ["04-21 10:30", "04-28 10:30", "05-01 10:30"],
        "0 0 */2 * FRI America/New_York": ["04-25 04:00", "05-09 04:00", "05-23 04:00"],
        "@monthly": ["04-30 15:00", "05-31 15:00", "06-30 15:00"],
    }
    assert report.notes == []
    assert report.warnings == ["Lines with no CRON_TZ above them run in Asia/Tokyo."]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("0 9 * * * curl -u ada:hunter2 localhost", "five time fields"),
        ("0 9 * * * root note", "no user"),
        ("0 9 * * note", "five time fields"),
        ("0 9 * * * ntoe", "Did you mean 'note'"),
        ("0 25 * * * note", "25"),
        ("0 0 31 2 * note", "never"),
        ("@reboot note", "beat_init"),
        ("0 9 * * * bill", "customer"),
        ("0 1 * * * note", "An earlier row"),
    ],
)
def test_a_line_that_cannot_be_carried_over_is_listed(app, beat, line, reason):
    [note] = import_text(app, f"0 1 * * * note\n{line}\n").left_out
    assert reason in note.reason
    assert "hunter2" not in repr(note)
    assert list(by_name(app)) == ["0 1 * * *"]


def test_an_unknown_zone_stores_nothing(app, beat):
    with pytest.raises(InvalidInput, match=r"Line 2: .*Did you mean 'Europe/Paris'"):
        import_text(app, "0 1 * * * note\nCRON_TZ=Europe/Pariss\n0 2 * * * note")
    assert by_name(app) == {}


def test_what_a_failed_crontab_command_leaves_is_refused(app, beat):
    with pytest.raises(InvalidInput, match="is empty"):
        import_text(app, "\n")


def test_a_repeat_keeps_the_owed_slot_and_lists_lines_that_are_gone(app, beat):
    import_text(app, "0 * * * * note\n0 3 * * * note")
    beat.clock.advance(hours=1)
    schedules = exported(app)
    report = import_text(app, "0 * * * * note")
    assert exported(app) == schedules
    assert outcomes(report) == {"0 3 * * *": "stale"}
    assert "Delete it" in reasons(report)["0 3 * * *"]
    assert len(beat.tick()) == 1


@pytest.mark.parametrize(
    ("remark", "encoding"),
    [
        ("Zoë\u2019s job\u2026 0 5 * * * note", "cp1252"),
        ("\u5831\u544a", "shift_jis"),
        ("page\f0 5 * * * note", "utf-8"),
        ("pasted\u20280 5 * * * note", "utf-8"),
    ],
)
def test_comments_and_other_variables_may_hold_anything(app, beat, remark, encoding):
    text = f"# {remark}\nGREETING={remark}\n0 1 * * * note # {remark}\n"
    assert import_text(app, text, encoding).left_out == []
    assert list(by_name(app)) == ["0 1 * * *"]


def test_a_job_in_another_encoding_is_left_out_alone(app, beat):
    [note] = import_text(app, "0 1 * * * note\n0 2 * * * café\n", "cp1252").left_out
    assert (note.name, note.reason) == ("line 2", "It is not UTF-8 text. Save the file as UTF-8.")
    assert list(by_name(app)) == ["0 1 * * *"]
