"""How long text is wrapped."""

import pytest

from celery_taskq_beat.cli.output import _wrapped


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("one two three four", ["one two", "three four"]),
        ("run `a b c d`.", ["run", "`a b c d`."]),
        ("a well-known-x", ["a", "well-known", "-x"]),
        ("a 請求書を毎月送る", ["a", "請求書を毎", "月送る"]),
        ("e\N{COMBINING ACUTE ACCENT}" * 11, ["e\u0301" * 10, "e\u0301"]),
    ],
)
def test_lines_fit_in_terminal_columns(text, lines):
    assert _wrapped(text, 10) == lines
