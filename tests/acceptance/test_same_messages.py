"""The same declarations give the same messages as Celery's own scheduler."""

from datetime import datetime

from tests.support.inbox import STAMPED
from tests.support.marks import on_postgresql
from tests.support.waiting import wait_until

QUEUES = ("default", "urgent", "routed", "own")
SOURCE = """
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import UUID

from celery import Task
from celery.beat import BeatLazyFunc
from celery.schedules import schedule

def queue(name):
    return app.conf.task_default_queue.replace("default", name)

class Overriding(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        return super().apply_async(args, {**kwargs, "added": True}, **options)

def task(name, **options):
    @app.task(name=name, **options)
    def anything(*args, **kwargs):
        pass

task("routed")
task("own", queue=queue("own"), priority=6, time_limit=40, ignore_result=True, expires=500)
task("overriding", base=Overriding)
app.conf.task_routes = {"routed": {"queue": queue("routed")}, "remote": {"queue": queue("routed")}}

def entry(name, task="note", when=1, args=(), kwargs=None, **options):
    app.conf.beat_schedule[name] = {
        "task": task, "schedule": when, "args": [name, *args], "kwargs": kwargs or {},
        "options": options,
    }

app.conf.beat_schedule = {}
entry("plain")
entry("timedelta", when=timedelta(seconds=1))
entry("relative", when=schedule(timedelta(seconds=1), relative=True))
entry("rich", args=[(1, 2), "caf\\u00e9 \\U0001f600", None, 1.5, b"bytes"], kwargs={
    "at": datetime(2030, 1, 2, tzinfo=UTC), "sum": Decimal("1.10"), "id": UUID(int=7),
    "nested": {"b": [1], "a": {}},
})
entry("lazy", args=[BeatLazyFunc(max, 3, 4)], kwargs={"least": BeatLazyFunc(min, 3, 4)})
entry("options", queue=queue("urgent"), priority=0, headers={"tenant": "acme"}, time_limit=30,
      soft_time_limit=20, shadow="other name", delivery_mode=1, MessageGroupId="a broker's own")
entry("expires", expires=300)
entry("countdown", countdown=200)
entry("eta", eta=datetime(2040, 1, 1, tzinfo=UTC))
entry("compressed", compression="zlib", serializer="json")
entry("linked", link=note.s("after"), link_error=note.s("failed"))
entry("routed", task="routed")
entry("own", task="own")
entry("overriding", task="overriding")
entry("remote", task="remote")

@app.on_after_finalize.connect
def add_more(sender, **_):
    sender.add_periodic_task(1, note.s("added", flag=True), name="added", priority=3)
    sender.add_periodic_task(1, note.s("unnamed").set(queue=queue("urgent")))
"""
ENTRIES = SOURCE.count("\nentry(") + SOURCE.count("add_periodic_task(")
OUR_HEADERS = {"taskq_fire", "taskq_copy", "taskq_slot", "taskq_source", "taskq_name"}


@on_postgresql
def test_every_field_is_as_stock_beat_sends_it(project, broker, store_url):
    project.write(STAMPED + SOURCE, **broker.settings, taskq_url=store_url)

    theirs = first_message_of_each(project.beat(scheduler=None, wait=False), broker)
    ours = first_message_of_each(project.beat(), broker)

    assert ours.keys() == theirs.keys()
    for name, fields in ours.items():
        for header in (*OUR_HEADERS, "cron_schedule_id", "periodic_task_name"):
            del fields["headers"][header]
        theirs[name]["headers"].setdefault("celery_beat_task", True)  # Celery adds it from 5.7
        assert fields == theirs[name], name


def first_message_of_each(beat, broker):
    found = {}

    def has_all():
        assert beat.is_alive
        for queue in QUEUES:
            for message in broker.drain(queue):
                found.setdefault(message.payload[0][0], fields_of(message, queue))
        return len(found) == ENTRIES

    wait_until(has_all, "a message of each entry", interval=0.3)
    beat.terminate()
    for queue in QUEUES:
        broker.drain(queue)
    return found


def fields_of(message, queue):
    """With what differs from one send to the next checked here, and then made comparable."""
    headers, properties = dict(message.headers), dict(message.properties)
    properties.pop("application_headers", None)
    properties.pop("delivery_tag", None)
    sent_at, pid = headers.pop("test_at"), headers.pop("test_pid")
    assert headers.pop("id") == headers.pop("root_id") == properties.pop("correlation_id")
    headers["origin"] = headers["origin"].replace(str(pid), "PID")
    properties["reply_to"] = len(properties["reply_to"])
    for name in ("eta", "expires"):
        if headers[name] and (instant := datetime.fromisoformat(headers[name])).year < 2040:
            headers[name] = round(instant.timestamp() - sent_at, -1)
    if "expiration" in properties:
        properties["expiration"] = round(int(properties["expiration"]), -4)
    return {
        "queue": queue,
        "body": message.body,
        "content_type": message.content_type,
        "content_encoding": message.content_encoding,
        "headers": headers,
        "properties": properties,
        "exchange": message.delivery_info["exchange"],
        "routing_key": message.delivery_info["routing_key"],
    }
