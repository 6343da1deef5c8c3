"""Sentry Crons and ping URLs, against a server on loopback."""

import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support.marks import on_redis, on_sqlite
from tests.support.waiting import wait_until

MANUAL = (Path(__file__).parents[2] / "docs/add-ons.md").read_text()
SENTRY_RECIPE, PING_RECIPE, *_ = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
SENTRY = """
import os

import sentry_sdk
from sentry_sdk.integrations.celery import CeleryIntegration

sentry_sdk.init(
    os.environ["MONITOR"].replace("//", "//key@") + "/1",
    integrations=[CeleryIntegration(monitor_beat_tasks=True, exclude_beat_tasks=["unwatched"])],
    auto_enabling_integrations=False,
    release="1",
    before_send=lambda event, _: event if event.get("type") == "check_in" else None,
)

@app.task(name="boom")
def boom():
    raise ValueError
"""
ENTRIES = """
from datetime import UTC, datetime, timedelta

from celery.schedules import crontab

def due_now(task, when, **more):
    return {"task": task, "schedule": when, "last_run_at": ago, **more}

app.conf.timezone = "Europe/Berlin"
# In the app's zone, since Celery 5.3's crontab misses a slot when the two dates differ.
ago = (datetime.now(UTC) - timedelta(minutes=11)).astimezone(app.timezone)
app.conf.beat_schedule = {
    "Ten minutes": due_now("note", crontab(minute="*/10"), options={"headers": {"own": 1}}),
    "interval": due_now("note", 600),
    "failing": due_now("boom", timedelta(minutes=10)),
    "note('a key like a call')": due_now("note", 600),
    "unwatched": due_now("note", 600, args=["unwatched"]),
}
"""


class Monitor(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Receiver)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.check_ins, self.pings = [], []

    def first_runs(self, count):
        """By monitor, the check-ins of its first run, once that has ended in `count` of them."""

        def ended():
            runs = {}
            for each in list(self.check_ins):
                runs.setdefault(each["check_in_id"], []).append(each)
            whole = [run for run in runs.values() if len(run) > 1][::-1]
            found = {run[0]["monitor_slug"]: run for run in whole}
            return found if len(found) >= count else None

        return {
            slug: sorted(
                (each["status"], each["monitor_config"], bool(each.get("duration"))) for each in run
            )
            for slug, run in wait_until(ended, f"the check-ins of {count} monitors").items()
        }


class Receiver(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.pings.append(self.path)
        self._answer()

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "br":
            body = pytest.importorskip("brotli").decompress(body)
        elif self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        items = map(json.loads, body.splitlines())
        self.server.check_ins += [item for item in items if "check_in_id" in item]
        self._answer()

    def _answer(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def monitor(project):
    with Monitor() as monitor:
        threading.Thread(target=monitor.serve_forever, args=[0.05], daemon=True).start()
        project.env |= {"MONITOR": monitor.url, "no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
        yield monitor
        monitor.shutdown()


@on_redis
@on_sqlite
def test_sentry_gets_the_check_ins_that_stock_beat_gives(project, broker, migrated_url, monitor):
    project.write(SENTRY + ENTRIES, **broker.settings, taskq_url=migrated_url)
    project.worker(wait=False)
    stock = project.beat(scheduler=None, wait=False)
    theirs = monitor.first_runs(4)
    project.wait_for_runs(1, args=["unwatched"])
    stock.terminate()
    monitor.check_ins.clear()

    project.beat()

    assert monitor.first_runs(4) == theirs
    assert [status for status, _, _ in theirs["failing"]] == ["error", "in_progress"]
    assert [status for status, _, _ in theirs["Ten minutes"]] == ["in_progress", "ok"]
    project.wait_for_runs(2, args=["unwatched"])
    assert {each["monitor_slug"] for each in monitor.check_ins} == theirs.keys()


@on_redis
@on_sqlite
def test_the_recipes_for_run_time_schedules(project, broker, migrated_url, monitor):
    source = SENTRY + SENTRY_RECIPE + PING_RECIPE
    project.write(source, **broker.settings, taskq_url=migrated_url)
    project.worker(wait=False)

    project.python(
        """
        options = {"name": "acme", "args": ["acme"], "timezone": "Asia/Tokyo"}
        create_schedule(sync_account, "0 9 * * *", **options).run_now()
        watch(note, "0 9 * * *", os.environ["MONITOR"] + "/good").run_now()
        watch(boom, "0 9 * * *", os.environ["MONITOR"] + "/bad").run_now()
        """
    )

    config = {"schedule": {"type": "crontab", "value": "0 9 * * *"}, "timezone": "Asia/Tokyo"}
    assert monitor.first_runs(1) == {"acme": [("in_progress", config, False), ("ok", config, True)]}
    wait_until(lambda: len(monitor.pings) == 2, "both pings")
    assert sorted(monitor.pings) == ["/bad/fail", "/good"]
