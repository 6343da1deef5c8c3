"""Entries that stock beat sends, however oddly they are written, give the same message."""

from datetime import datetime, timedelta
from uuid import UUID

import pytest
from celery import Task
from celery import beat as stock
from kombu import Queue

from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.schedules.declarations import Declarations
from tests.support.publishing import add_job, outgoing, publish

ENTRIES = {
    "options=()": {"options": ()},
    "options=[]": {"options": []},
    "options=''": {"options": ""},
    "kwargs=()": {"kwargs": ()},
    "args=None": {"args": None},
    "args={}": {"args": {}},
    "args of one letter": {"args": "a"},
    "args as a dict": {"args": {"a": 1}},
    "args as a range": {"args": range(2)},
    "args as a set": {"args": {7}},
    "retry_errors": {
        "options": {"retry": True, "retry_policy": {"max_retries": 3, "retry_errors": (OSError,)}}
    },
    "an errback": {"options": {"retry_policy": {"errback": print}}},
    "a UUID": {"options": {"task_id": UUID(int=1)}},
    "queues in a tuple": {"options": {"declare": (Queue("celery"),)}},
    "an override's option": {"options": {"lock": {"on": {"a", "b"}, "for": timedelta(hours=1)}}},
    "ran in the year 1": {"last_run_at": datetime.min},
    "a name of its own": {"name": "other", "total_run_count": 3, "relative": None},
}


class Locking(Task):
    def apply_async(self, args=None, kwargs=None, lock=None, **options):
        if lock:
            args = [sorted(lock["on"]), lock["for"].total_seconds()]
        return super().apply_async(args, kwargs, **options)


def next_message(app):
    with app.connection() as connection:
        message = connection.default_channel.basic_get("celery", no_ack=True)
    return message.headers["task"], message.decode(), message.delivery_info


@pytest.mark.parametrize("name", [*ENTRIES, "pairs"])
def test_the_message_equals_stock_beats(app, publisher, name):
    def declare():
        entry = {"task": "job", "schedule": 5, **ENTRIES.get(name, {})}
        entry |= {"options": dict(entry["options"])} if entry.get("options") else {}
        app.conf.beat_schedule = {name: list(entry.items()) if name == "pairs" else entry}

    add_job(app, base=Locking)
    app.conf.result_expires = None
    declare()
    scheduler = stock.Scheduler(app)
    scheduler.apply_async(scheduler.schedule[name], advance=False)
    expected = next_message(app)

    declare()
    runtime = Runtime.of(app)
    declarations = Declarations(runtime)
    assert declarations.problems == []
    call = runtime.codec.decode("job", declarations.by_identity["job", name].definition.payload)
    assert publish(publisher, outgoing()._replace(call=call)).refused == []
    assert next_message(app) == expected
