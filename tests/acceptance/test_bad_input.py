"""What a person sees from `celery beat` when an entry, a row, a URL or a setting is wrong."""

import re

import pytest
from sqlalchemy import make_url

from celery_taskq_beat import create_schedule, get_schedule
from celery_taskq_beat.store.tables import schedules
from tests.support.databases import execute
from tests.support.inbox import Inbox
from tests.support.marks import on_redis, on_servers
from tests.support.servers import free_port
from tests.support.waiting import wait_until

PASSWORD = "hunter2hunter2"

# Each entry, and what its report must say.
BAD_ENTRIES = {
    "no-task": ('{"schedule": 1}', "task"),
    "no-schedule": ('{"task": "note"}', "schedule"),
    "not-a-dict": ('"note"', "dict"),
    "bad-cron": ('{"task": "note", "schedule": "61 * * * *"}', "61"),
    "never": ('{"task": "note", "schedule": "0 0 31 2 *"}', "never"),
    "negative": ('{"task": "note", "schedule": -5}', "-5"),
    "bad-zone": ('{"task": "note", "schedule": 1, "timezone": "Europe/Pariss"}', "Europe/Paris'"),
    "typo": ('{"task": "note", "schedule": 1, "overlapp": "skip"}', "'overlap'"),
    "bad-args": ('{"task": "note", "schedule": 1, "args": [SECRET, object()]}', "serial"),
    "raises": ('{"task": "note", "schedule": Broken()}', "out of order"),
}


@on_redis
def test_bad_entries_are_reported_and_the_others_fire(project, broker):
    entries = "".join(f"{name!r}: {source}, " for name, (source, _) in BAD_ENTRIES.items())
    project.write(
        f"""
        from celery.schedules import BaseSchedule

        SECRET = {PASSWORD!r}

        class Broken(BaseSchedule):
            def is_due(self, last_run_at):
                raise RuntimeError("out of order")

        app.conf.beat_schedule = {{{entries} "good": {{"task": "note", "schedule": 1}}}}
        """,
        **broker.settings,
    )
    beat = project.beat()

    assert {sent.name for sent in Inbox(broker).wait_for(3)} == {"good"}
    for name, (_, cause) in BAD_ENTRIES.items():
        assert any(name in line and cause in line for line in beat.log.splitlines()), name
    assert PASSWORD not in beat.log


BAD_ROWS = {
    "never": {"expression": "0 0 31 2 *"},
    "garbled": {"expression": "whenever"},
    "lost-zone": {"timezone": "Mars/Olympus"},
    "new-kind": {"kind": "lunar"},
    "undecodable": {"payload": b"\xff" + PASSWORD.encode()},
}


@on_redis
def test_bad_rows_are_kept_with_their_error_and_the_others_fire(project, broker, migrated_url, app):
    project.write(**broker.settings, taskq_url=migrated_url)
    app.conf.taskq_url = migrated_url
    for name in (*BAD_ROWS, "good"):
        create_schedule(app.signature("note"), "* * * * * *", name=name)
    for name, damage in BAD_ROWS.items():
        execute(migrated_url, schedules.update().where(schedules.c.name == name).values(damage))
    beat = project.beat()

    assert {sent.name for sent in Inbox(broker).wait_for(3)} == {"good"}
    for name in BAD_ROWS:
        error = wait_until(
            lambda name=name: get_schedule("note", name).last_fire_error, name, timeout=10
        )
        assert PASSWORD not in error
        logged = re.compile(f"cron fire failed.*{name}")  # It follows the commit.
        wait_until(lambda logged=logged: logged.search(beat.log), "its log line")
    assert PASSWORD not in beat.log


@pytest.mark.parametrize(
    ("settings", "mend"),
    [
        ({"taskq_url": f"user:{PASSWORD} at db"}, "taskq_url is not a database URL"),
        ({"taskq_url": f"postgresq://user:{PASSWORD}@127.0.0.1/app"}, "'postgresql'"),
        ({"taskq_url": f"postgresql://user:p@{PASSWORD}@127.0.0.1/app"}, "%40"),
        ({"taskq_url": "sqlite:///no/such/folder/store"}, "a folder that exists"),
        ({"taskq_uri": f"postgresql://user:{PASSWORD}@127.0.0.1/app"}, "'taskq_url'"),
        ({"taskq_tick_interval": "soon"}, "taskq_tick_interval"),
        ({"taskq_auto_migrate": False}, "migrate up"),
    ],
    ids=["no-url", "scheme", "at-sign", "folder", "unknown", "value", "not-migrated"],
)
def test_a_bad_setting_stops_beat_and_names_the_mend(project, settings, mend):
    beat = project.write(**settings).beat(wait=False)

    assert beat.wait() != 0
    assert mend in beat.log
    assert PASSWORD not in beat.log


@on_servers
def test_a_refused_login_is_reported_without_the_password(project, store_url):
    url = make_url(store_url).set(
        username="nobody_at_all", password=PASSWORD, database="no_such_db"
    )
    project.write(taskq_url=url.render_as_string(hide_password=False))

    beat = project.beat(wait=False).wait_for_log("no_such_db failed")

    assert PASSWORD not in beat.log


@pytest.mark.parametrize("scheme", ["redis", "amqp"])
def test_a_broker_that_is_not_there_is_reported_without_the_password(project, scheme):
    project.write(
        'app.conf.beat_schedule = {"often": {"task": "note", "schedule": 1}}',
        broker_url=f"{scheme}://user:{PASSWORD}@127.0.0.1:{free_port()}/0",
    )

    beat = project.beat(wait=False).wait_for_log("refused")

    assert beat.is_alive
    assert PASSWORD not in beat.log
