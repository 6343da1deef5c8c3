"""django-tenants, tenant-schemas-celery and django-celery-results, in one real project."""

import json
from pathlib import Path

from sqlalchemy import make_url

from tests.support.databases import plain_engine
from tests.support.marks import on_postgresql, on_redis
from tests.support.waiting import wait_until

SOURCE = """
import django
from django.db import connection
from tenant_schemas_celery.app import CeleryApp

from celery_taskq_beat import Actor

app = CeleryApp("proj")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.conf.update(BROKER)
django.setup()

@app.task(name="where", base=Actor)
def where(label):
    record(label=label, schema=connection.schema_name)

def factory():
    return {"label": f"made in {connection.schema_name}"}

app.conf.beat_schedule = {"yearly": {"task": "where", "schedule": 3e7, "args": ["declared"]}}
"""
SET_UP = """
from customers.models import Customer
from django_celery_results.models import GroupResult, TaskResult

with connection.schema_editor() as editor:
    for model in (Customer, TaskResult, GroupResult):
        editor.create_model(model)
    for name in ("acme", "globex"):
        editor.execute(f"CREATE SCHEMA {name}")
Customer.objects.bulk_create(Customer(schema_name=name) for name in ("acme", "globex"))
"""
STORE = """
import asyncio

from django.db import transaction
from django_tenants.utils import schema_context

from celery_taskq_beat import aio, create_schedule, get_schedule, schedule_once

async def from_a_view():
    with schema_context("acme"):
        await aio.schedule_once(where, "aio", run_in=0)

asyncio.run(from_a_view())
schedule_once(where, "public", run_in=0)
with schema_context("acme"):
    schedule_once(where, "once", run_in=0)
    schedule_once(where.s("own").set(headers={"_schema_name": "globex"}), run_in=0)
    schedule_once(where.si("first") | where.si("second"), run_in=0)
    with transaction.atomic():
        schedule_once(where, "in a transaction", run_in=0, connection=connection)
    handle = create_schedule(where, 1, name="acme-sync", args=["unedited"], enabled=False)
    create_schedule(where, 1, name="made", payload_factory=factory, max_runs=1)
    get_schedule(where, "yearly").run_now()
    app.conf.broker_write_url = "redis+socket:///no/such/socket"  # so that beat must send it
    app._taskq_runtime.idle_publishers.clear()
    where.delay("call")
with schema_context("globex"):
    handle.update(args=["schedule"], options={"priority": 1}, max_runs=1, enabled=True)
"""


@on_redis
@on_postgresql
def test_work_runs_in_the_tenant_that_made_it(project, broker, store_url):
    url = make_url(store_url)
    database = {"ENGINE": "django_tenants.postgresql_backend", "NAME": url.database}
    given = {"USER": url.username, "PASSWORD": url.password, "HOST": url.host, "PORT": url.port}
    project.env |= {
        "DATABASE": json.dumps(database | {name: value or "" for name, value in given.items()}),
        "DJANGO_SETTINGS_MODULE": "tenant_settings",
        "PYTHONPATH": f"{Path(__file__).with_name('tenant_site')}:{Path(__file__).parents[2]}",
    }
    project.write(f"BROKER = {broker.settings!r}{SOURCE}").python(SET_UP)
    project.worker(wait=False)
    project.beat()

    assert "Beat will send fire" in project.python(STORE).stderr

    in_acme = ("aio", "once", "first", "second", "in a transaction", "call", "schedule")
    in_acme += ("made in acme",)
    assert {run.label: run.schema for run in project.wait_for_runs(11)} == {
        **dict.fromkeys(in_acme, "acme"),
        "own": "globex",
        "public": "public",
        "declared": "public",
    }

    def rows(query):
        with plain_engine(store_url).connect() as connection:
            return connection.exec_driver_sql(query).scalars().all()

    assert rows("SELECT schemaname FROM pg_tables WHERE tablename = 'taskq_once'") == ["public"]
    named = "SELECT periodic_task_name FROM django_celery_results_taskresult"
    names = wait_until(lambda: len(found := rows(named)) == 11 and found, "all results")
    assert sorted(filter(None, names)) == ["acme-sync", "made", "yearly"]
