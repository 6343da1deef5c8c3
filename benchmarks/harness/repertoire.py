"""Every call and command, in an order that leaves the store nearly as it was found."""

import shlex
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice

from celery.bin.celery import celery
from click.testing import CliRunner

from benchmarks.harness.stage import seconds_of
from celery_taskq_beat import (
    Actor,
    CronScheduleSpec,
    OneOff,
    SingletonCollision,
    cancel_scheduled,
    create_schedule,
    schedule_once,
)
from celery_taskq_beat.admin import asgi_app
from tests.admin.client import Operator, client_of

PAGE = 20
LATER = datetime.now(UTC) + timedelta(days=365)
PAST = (datetime(2020, 1, 1, tzinfo=UTC), datetime(2020, 1, 3, tzinfo=UTC))


def time_calls(api, runner, note, failed_id):
    """Seconds for each call of `api`, which is the package or its `aio`."""
    app, seconds = note.app, {}

    def timed(name, call, /, *args, **kwargs):
        results = []
        seconds[name] = seconds_of(lambda: results.append(_finish(runner, call(*args, **kwargs))))
        return results[0]

    def function(name, /, *args, **kwargs):
        return timed(name, getattr(api, name), *args, app=app, **kwargs)

    def listing(name, *filters, **fixed):
        for wanted in ({}, *filters):
            label = " ".join(f"{k}={v}" if isinstance(v, str) else k for k, v in wanted.items())
            timed(f"{name} {label}".strip(), getattr(api, name), app=app, **wanted, **fixed)

    function("create_schedule", note, "0 * * * *", name="timed")
    handle = function("get_schedule", note, "timed")
    for method, *args in (
        ("refresh",),
        ("disable",),
        ("enable",),
        ("update", "30 * * * *"),
        ("skip_next",),
        ("run_now",),
        ("backfill", *PAST),
        ("pending_backfills",),
        ("cancel_backfills",),
        ("next_slots",),
        ("history",),
        ("skipped",),
        ("delete",),
    ):
        timed(f"handle.{method}", getattr(handle, method), *args)
    specs = [CronScheduleSpec(note, "0 0 1 1 *", name=f"bulk-{n}") for n in range(100)]
    function("create_schedules", specs, replace=True)
    function("schedule_once", note, run_at=LATER, run_key="timed")
    function("cancel_scheduled", "timed")
    function("schedule_many", [OneOff(note, run_at=LATER, run_key=f"b{n}") for n in range(100)])
    function("get_fire", failed_id)
    function("resend", failed_id)
    function("set_limit", note, None)
    function("get_limit", note)
    rare = ({"actor": "job3"}, {"actor": "unused"}, {"tag": "unused"})
    listing("list_schedules", *rare, {"state": "retired"})
    listing("list_scheduled", *rare, {"run_key": "key-7"}, {"since": LATER})
    listing(
        "list_fires",
        *rare,
        {"actor": "job3", "name": "tenant-0003"},
        {"run_key": "key-7"},
        {"state": "succeeded"},
        {"state": "failed"},
        {"state": "lost"},
        {"source": "backfill"},
        {"until": datetime.now(UTC) - timedelta(days=3)},
        limit=PAGE,
    )
    return seconds


def time_in_transactions(engine, note):
    """The calls that users most often make with `connection=`."""

    def in_one(call, *args, **kwargs):
        with engine.begin() as connection:
            call(*args, app=note.app, connection=connection, **kwargs)

    calls = {
        "schedule_once": partial(in_one, schedule_once, note, run_at=LATER, run_key="timed"),
        "cancel_scheduled": partial(in_one, cancel_scheduled, "timed"),
        "create_schedule": partial(in_one, create_schedule, note, 60, name="joined", replace=True),
    }
    return {f"{name} connection=": seconds_of(call) for name, call in calls.items()}


def time_actors(app):
    """`delay` under each rule. After the first round, a singleton's is refused."""
    rules = {"singleton": True, "max_pending": 1000, "unique_for": 3600}
    seconds = {}
    for rule, value in rules.items():
        task = app.task(name=rule, base=Actor, shared=False, **{rule: value})(_nothing)
        seconds[f"Actor with {rule}"] = seconds_of(_call_unless_refused, task)
    return seconds


def _nothing():
    pass


def _call_unless_refused(task):
    with suppress(SingletonCollision):
        task.apply_async(identity_key="timed")


def time_buttons(note, failed_id):
    """Each of the admin pages' actions, with the page that follows it."""
    handle = create_schedule(note, "0 * * * *", name="clicked")
    schedule_once(note, run_at=LATER, run_key="clicked")
    pages = dict.fromkeys(("skip", "run", "disable", "enable"), f"/schedules/{handle.id}")
    pages |= {"resend": f"/fires/{failed_id}", "cancel": "/once?key=clicked"}
    seconds = {}
    with client_of(asgi_app(note.app, authorize=lambda _: True, actions=True)) as client:
        operator = Operator(client)

        def click(form):
            if (page := operator.submit(form)).status != 200:
                raise RuntimeError(f"{form.action} gave {page.status}: {page.text}")

        for verb, path in pages.items():
            seconds[f"button: {verb}"] = seconds_of(click, operator.open(path).form(verb))
    handle.delete()
    return seconds


def _finish(runner, result):
    """Awaits what needs it, and reads the start of a listing."""
    if isinstance(result, AsyncIterator):
        result = _first_of(result)
    if isinstance(result, Coroutine):
        return runner.run(result)
    return list(islice(result, PAGE)) if isinstance(result, Iterator) else result


async def _first_of(items):
    await anext(items, None)
    await items.aclose()


def time_commands(app, failed_id):
    lines = (
        "create note '0 * * * *' --name timed --tag timed",
        "update note 2h --name timed",
        "show note --name timed",
        "disable note --name timed",
        "enable note --name timed",
        "disable --tag timed",
        "enable --tag timed",
        "skip note --name timed",
        "run note --name timed",
        "backfill note 2020-01-01 2020-01-02 --name timed --no-wait",
        "backfill note --cancel --name timed",
        "delete note --name timed",
        "create note '0 * * * *' --name timed --tag timed",
        "delete --tag timed --yes",
        "list unused",
        "list --state retired",
        "history",
        "history job3",
        "history job3 --name tenant-0003",
        "history --state failed",
        "once add note --in 48h --run-key timed",
        "once list --run-key timed",
        "once cancel timed",
        "limit note --clear",
        "next '0 9 * * 1'",
        "sync",
        "migrate status",
        "migrate up",
        "status",
    )
    seconds = {f"taskq {line}": seconds_of(command, app, line) for line in lines}
    return seconds | {"taskq resend": seconds_of(command, app, f"resend {failed_id}")}


def command(app, line):
    arguments = ["-A", app, "taskq", *shlex.split(line)]
    result = CliRunner().invoke(celery, arguments, catch_exceptions=False)
    if result.exit_code != (line == "status"):  # which finds that no beat runs
        raise RuntimeError(f"{line} exited with {result.exit_code}: {result.output}")
