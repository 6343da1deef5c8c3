from datetime import datetime

import pytest

from celery_taskq_beat import InvalidInput
from celery_taskq_beat.cli.instants import InstantReader

NOW = datetime.fromisoformat("2027-02-28T23:30:00Z")  # already 1 March in Berlin


def read(text, zone="Europe/Berlin", **options):
    return InstantReader(zone, NOW).read("--at", text, **options)


@pytest.mark.parametrize(
    "text",
    [
        "2027-03-01 09:00",
        "2027-03-01T09:00",
        "20270301T090000",
        "2027/3/1 9:00:00",
        "\ufeff 2027-03-01   09:00\r\n",
        "1 March 2027 9am",
        "1 MAR 2027, 9:00 A.M.",
        "March 1st, 2027 at 9 am",
        "Monday 1 March 2027 09:00",
        "01-Mar-2027 09:00",
        "9am on 1 march 2027",
        "today 9am",
    ],
)
def test_a_time_with_no_offset_is_read_in_the_zone_which_is_named(text, capsys):
    assert read(text) == datetime.fromisoformat("2027-03-01T08:00Z")
    assert "Europe/Berlin: Mon 2027-03-01 09:00 CET" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "2027-03-01t08:00z",
        "2027-03-01T09:00:00+01:00",
        "2027-03-01 09:00:00.000+01",
        "2027-03-01 08:00 UTC",
        "2027-03-01 02:00 -0600",
        "2027-03-01 10:00 GMT+2",
        "1 March 2027 1:30pm utc+5:30",
        "2027-03-01 03:00 america/new_york",
        "in 8h 30m",
    ],
)
def test_an_offset_or_zone_in_the_text_decides(text, capsys):
    assert read(text) == datetime.fromisoformat("2027-03-01T08:00Z")
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("text", "instant"),
    [
        ("13/02/2027", "2027-02-12T23:00Z"),
        ("02/13/2027", "2027-02-12T23:00Z"),
        ("03.03.2027 12am", "2027-03-02T23:00Z"),
        ("1 Sept 2027 noon", "2027-09-01T10:00Z"),
        ("tomorrow 12pm", "2027-03-02T11:00Z"),
        ("2h ago", "2027-02-28T21:30Z"),
        ("NOW", "2027-02-28T23:30Z"),
    ],
)
def test_other_spellings(text, instant):
    assert read(text) == datetime.fromisoformat(instant)


def test_a_date_alone_is_its_first_or_last_instant_even_with_no_midnight():
    assert read("2018-11-04", "America/Sao_Paulo") == datetime.fromisoformat("2018-11-04T03:00Z")
    assert read("2027-03-28", is_end=True) == datetime.fromisoformat("2027-03-28T21:59:59.999999Z")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("01/02/2027", "Write 2027-01-02 or 2027-02-01"),
        ("1.2.2027 09:00", "day or the month"),
        ("2027-10-31 02:30", r"occurs twice .*02:30:00\+02:00 .*02:30:00\+01:00"),
        ("2027-03-28 02:30", "does not occur in Europe/Berlin"),
        ("2027-03-14 02:30 America/New_York", "does not occur in America/New_York"),
        ("2027-03-01 09:00 CST", "abbreviations such as CST"),
        ("2027-03-01 9am est", "abbreviations such as EST"),
        ("2027-03-01 09:00 Europe/Berln", "Did you mean 'Europe/Berlin'"),
        ("Tue 1 March 2027", "2027-03-01 is a Monday"),
        ("2027-13-01", "no valid date"),
        ("2027-02-30", "no valid date"),
        ("1 March 9am", "four-digit year"),
        ("01/03/27", "four-digit year"),
        ("09:00", "no valid date"),
        ("2027-03-01 9", "no valid date"),
        ("2027-03-01 25:00", "no valid time"),
        ("2027-03-01 13pm", "no valid time"),
        ("9999-12-31", "out of range"),
        ("", "no valid date"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused_with_the_cause(text, cause):
    with pytest.raises(InvalidInput, match=f"^--at .*{cause}"):
        read(text)
