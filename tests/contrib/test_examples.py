"""The examples, run as their READMEs say, with real beats and workers."""

import json
import re
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import pytest

from celery_taskq_beat.store.engine.database import parse_url
from tests.support.marks import on_postgresql, on_redis
from tests.support.waiting import wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = on_redis


def copy(example, project):
    ignored = shutil.ignore_patterns("*.sqlite3*", "__pycache__")
    shutil.copytree(EXAMPLES / example, project.folder, ignore=ignored, dirs_exist_ok=True)


def append(file, text):
    file.write_text(f"{file.read_text()}\n{text}\n")


def start(project, module):
    project.taskq("migrate", "up", module=module)
    project.beat(module=module, scheduler=None)
    project.worker(module=module, pool="prefork", concurrency=1)


def test_django_tenants(project, broker):
    pytest.importorskip("django", "5.1", "The example sets SQLite's transaction_mode.")
    copy("django_tenants", project)
    own_queues = {f"CELERY_{name.upper()}": value for name, value in broker.settings.items()}
    append(project.folder / "saas/settings.py", f"globals().update({own_queues!r})")

    def manage(*arguments, **options):
        return project.run("manage.py", *arguments, **options)

    assert "Ran 2 tests" in manage("test").stderr
    manage("migrate")
    start(project, "saas")

    manage("tenant", "add", "acme", "--when", "* * * * * *", "--timezone", "Europe/Paris")
    refused = manage("tenant", "add", "globex", "--timezone", "Europe/Pariss", check=False)
    assert refused.returncode and "Europe/Paris'" in refused.stderr
    manage("tenant", "add", "globex")

    def reports():
        slots = manage("tenant", "reports", "acme").stdout.split()
        return len(slots) >= 2 and list(map(datetime.fromisoformat, slots))

    first, second, *_ = wait_until(reports, "two reports")
    assert second - first == timedelta(seconds=1)

    manage("tenant", "suspend", "acme")
    listed = json.loads(project.taskq("list", "--json", module="saas").stdout)
    assert {(each["actor"], each["name"], each["state"]) for each in listed} >= {
        ("tenants.tasks.build_report", "acme", "disabled"),
        ("tenants.tasks.build_report", "globex", "enabled"),
        ("tenants.tasks.delete_old_reports", "", "enabled"),
    }


@on_postgresql
def test_fastapi_deadlines(project, broker, store_url):
    pytest.importorskip("psycopg", reason="The example is written for psycopg 3.")
    copy("fastapi_deadlines", project)
    append(project.folder / "tasks.py", f"app.conf.update({broker.settings!r})")
    project.env["DATABASE_URL"] = parse_url(store_url).render_as_string(hide_password=False)
    start(project, "tasks")
    server = project.spawn("uvicorn", "-m", "uvicorn", "service:api", "--port=0")
    address = re.search(r"http://\S+", server.wait_for_log("Uvicorn running on").log)[0]

    def deadline(**later):
        return {"pay_by": (datetime.now(UTC) + timedelta(**later)).isoformat()}

    with httpx.Client(base_url=address, trust_env=False, timeout=30) as client:
        paid, moved, waiting = (
            f"/orders/{client.post('/orders', json=deadline(hours=1)).json()['id']}"
            for _ in range(3)
        )
        assert client.post(f"{paid}/payment").json()["state"] == "paid"
        assert client.put(f"{moved}/deadline", json=deadline(seconds=1)).is_success
        wait_until(lambda: client.get(moved).json()["state"] == "expired", "the order to expire")

        assert client.post(f"{moved}/payment").status_code == 409
        assert client.put(f"{paid}/deadline", json=deadline(seconds=1)).status_code == 409
        assert [client.get(each).json()["state"] for each in (paid, waiting)] == ["paid", "unpaid"]
    pending = json.loads(project.taskq("once", "list", "--json", module="tasks").stdout)
    assert [entry["run_key"] for entry in pending] == ["expire:3"]
