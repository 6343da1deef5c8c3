"""What `taskq admin` refuses before it serves anything."""

import pytest


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--role=editor", "--editable-task go together"),
        ("--role=operator --editable-task=bill", "--editable-task go together"),
        ("--role=viewer --actions", "contradict"),
        ("--role=admin", "Choose from: viewer"),
        ("--prefix=/a/{b}", "not a plain path"),
        ("--editable-task=bil", "The app has no task 'bil'"),
        ("--role=operator", "Set TASKQ_ADMIN_TOKEN"),
        ("--editable-task=far.away --remote", "Set TASKQ_ADMIN_TOKEN"),
    ],
)
def test_options_that_cannot_work(taskq, monkeypatch, options, message):
    monkeypatch.delenv("TASKQ_ADMIN_TOKEN", raising=False)
    assert message in taskq.error(f"admin --port=0 {options}")
