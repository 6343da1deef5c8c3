import sqlite3
from contextlib import closing

import pytest
from cryptography.fernet import Fernet

from celery_taskq_beat import get_schedule
from celery_taskq_beat.store.schema import HEAD
from tests.support.marks import on_sqlite

CHARGE = "billing.charge"
NIGHTLY = {"task": CHARGE, "schedule": "0 3 * * *"}


def test_migrate(app, taskq, store_url):
    app.conf.taskq_url = store_url
    assert taskq.json("migrate status", exits=1)["state"] == "missing"
    assert "migrate up" in taskq.error("list")
    assert "Created" in taskq.text("migrate up")
    assert "up to date" in taskq.text("migrate up")
    assert taskq.json("migrate status")["revision"] == HEAD


def test_the_printed_sql_makes_a_working_store(app, taskq, tmp_path):
    file = tmp_path / "by-hand.sqlite3"
    app.conf.taskq_url = f"sqlite:///{file}"
    script = taskq("migrate up --sql").stdout
    assert not file.exists()
    with closing(sqlite3.connect(file)) as connection:
        connection.executescript(script)
    taskq(f"create {CHARGE} 5m")
    assert "CREATE" not in taskq(f"migrate up --sql --from {HEAD}").stdout
    assert "--from is '9999'" in taskq.error("migrate up --sql --from 9999")
    taskq(f"migrate up --from {HEAD}", exits=2)


@pytest.mark.parametrize("name", ["elsewhere", "elsewhere.sqlite3"])
def test_a_default_store_is_found_by_beats_file_name(app, taskq, tmp_path, name):
    assert "taskq -s FILE" in taskq.error("list")
    taskq(f"-s {name} migrate up")
    assert (tmp_path / "elsewhere.sqlite3").exists()
    assert taskq.json(f"-s {name} list") == []
    app.conf.taskq_url = "sqlite:///other"
    assert "Leave -s out" in taskq.error(f"-s {name} list")
    assert "-s FILE" not in taskq.error("list")


@on_sqlite
def test_sync(app, taskq, migrated_url):
    app.conf.update(taskq_url=migrated_url, beat_schedule={"a": NIGHTLY})
    assert taskq.json("sync --dry-run")["created"] == [{"actor": CHARGE, "name": "a"}]
    assert taskq.json("list") == []
    taskq("sync")
    app.conf.beat_schedule = {"b": NIGHTLY, "bad": NIGHTLY | {"schedule": "0 0 31 2 *"}}
    assert len(taskq.json("sync --dry-run", exits=1)["problems"]) == 1
    output = taskq.text("sync", exits=1)
    assert "1 created, 0 updated, 1 retired" in output
    assert "'bad' will not run" in output
    assert [record["state"] for record in taskq.json("list")] == ["retired", "enabled"]


@on_sqlite
def test_sync_adopts_a_renamed_apps_store(app, taskq, migrated_url):
    app.conf.taskq_url = migrated_url
    taskq("sync")
    app.main = "renamed"
    assert "serves the app 'proj'" in taskq.text("status", exits=1)
    assert "--adopt" in taskq.error("sync")
    taskq("sync --adopt")
    taskq("sync")


def test_sync_yields_to_a_live_beat_with_other_declarations(app, taskq, beat):
    beat.tick()
    app.conf.beat_schedule = {"a": NIGHTLY}
    assert "changes nothing while" in taskq("sync --dry-run").stderr
    assert "Nothing was changed" in taskq.error("sync")


@on_sqlite
def test_reseal_lets_the_old_key_go(app, taskq, migrated_url):
    old, new = Fernet.generate_key(), Fernet.generate_key()
    app.conf.update(taskq_url=migrated_url, taskq_encryption_keys=[old])
    taskq(f"create {CHARGE} 5m --args '[7]'")
    app.conf.taskq_encryption_keys = [new]
    assert "No key opens 1 payload" in taskq.error("reseal")
    assert "every 5 minutes" in taskq.text(f"show {CHARGE}")
    app.conf.taskq_encryption_keys = [new, old]
    assert taskq.json("reseal") == {"rewritten": 1, "unreadable": 0}
    app.conf.taskq_encryption_keys = [new]
    assert list(get_schedule(CHARGE).args) == [7]
