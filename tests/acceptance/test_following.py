"""A Django project moves from django-celery-beat's scheduler to two of these beats, and back.

Only its settings change. Every run of a task records itself.
"""

import json
import time
from collections import Counter

import pytest

from tests.admin import scene
from tests.support import django_beat
from tests.support.databases import execute, through_second_driver
from tests.support.marks import on_servers
from tests.support.project import BEAT_READY
from tests.support.servers import free_port
from tests.support.waiting import wait_until

APP = """
app.config_from_object("django.conf:settings", namespace="CELERY")
"""
# The application's code, which runs each line that appears in the folder `orders`.
SHELL = """
import django, pathlib, time
from datetime import timedelta
django.setup()
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.utils import timezone
from django_celery_beat.models import *

def every(count, period="seconds"):
    return IntervalSchedule.objects.create(every=count, period=period)

def add(name, **fields):
    return PeriodicTask.objects.create(name=name, task="note", args=f'["{name}"]', **fields)

def clocked(name, seconds):
    when = ClockedSchedule.objects.create(clocked_time=timezone.now() + timedelta(seconds=seconds))
    add(name, clocked=when, one_off=True)

User.objects.create_superuser("ops", password="ops")
print("through", connection.Database.__name__)
order = pathlib.Path("order.py")
while True:
    if order.exists():
        exec(order.read_text())
        order.unlink()
    time.sleep(0.05)
"""


class Site:
    def __init__(self, project, url):
        self.project, self.url = project, url
        self.shell = project.spawn("shell", "-c", SHELL).wait_for_log("through")

    def do(self, code):
        draft = self.project.folder / "draft"
        draft.write_text(code)
        order = draft.rename(self.project.folder / "order.py")
        wait_until(lambda: not (order.exists() and self.shell.is_alive), code)
        assert self.shell.is_alive, self.shell.log

    def runs(self, name):
        return self.project.runs(args=[name])

    def wait(self, name, more=1):
        return self.project.wait_for_runs(len(self.runs(name)) + more, args=[name])

    def row(self, name):
        columns = "id, enabled, total_run_count"
        query = f"SELECT {columns} FROM django_celery_beat_periodictask WHERE name = :name"
        return execute(self.url, query, {"name": name})[0]

    def settle(self):
        """Returns once beat has noticed all earlier changes, and the worker has caught up."""
        name = f"marker {time.monotonic_ns()}"
        self.do(f"clocked({name!r}, 0)")
        self.project.wait_for_runs(1, args=[name])
        self.wait("steady", 2)


def sign_in(page):
    page.goto("/admin/")
    page.get_by_label("Username").fill("ops")
    page.get_by_label("Password").fill("ops")
    page.get_by_role("button", name="Log in").click()
    page.get_by_text("Site administration").wait_for()


TASKS = "/admin/django_celery_beat/periodictask/"


def save_form(page, path, arguments, **fields):
    page.goto(TASKS + path)
    for name, value in fields.items():
        field = page.locator(f"#id_{name}")
        field.fill(value) if name == "name" else field.select_option(value)
    page.locator("fieldset", has=page.locator("#id_args")).locator("summary").click()
    page.locator("#id_args").fill(json.dumps(arguments))
    page.locator("[name=_save]").first.click()
    page.get_by_text("successfully").wait_for()


def act_on(page, row_id, action):
    page.goto(TASKS)
    page.locator(f".action-select[value='{row_id}']").check()
    page.locator("[name=action]").select_option(action)
    page.locator("[name=index]").click()
    if action == "delete_selected":
        page.locator("#content [type=submit]").click()
    page.get_by_text("successfully").wait_for()


@pytest.mark.timeout(400)
@on_servers
@pytest.mark.parametrize("broker_kind", ["redis"])
def test_switching_and_going_back(project, broker, store_kind, store_url):
    is_postgresql = store_kind == "postgresql"
    url = through_second_driver(store_kind, store_url) if is_postgresql else store_url
    theirs = {"CELERY_BEAT_SCHEDULER": django_beat.THEIR_SCHEDULER}
    ours = {
        "CELERY_BEAT_SCHEDULER": "celery_taskq_beat.Scheduler",
        "CELERY_TASKQ_URL": url,
        "CELERY_TASKQ_FOLLOW": "django-celery-beat",
    }
    project.write(APP, **broker.settings, beat_max_loop_interval=1)
    django_beat.set_up(project, url, with_admin=True, **theirs)
    site = Site(project, url)
    assert "through psycopg2" in site.shell.log or not is_postgresql
    long_ago = "last_run_at=timezone.now() - timedelta(days=400)"
    site.do(f"add('before', interval=every(1, 'hours'), {long_ago})")
    old_beat = project.beat(scheduler=None, wait=False)
    # It saves its first run at once, and would lose it to a signal in the middle of that.
    wait_until(lambda: site.row("before").total_run_count, "the old beat to save its run")
    old_beat.terminate()

    django_beat.write_settings(project, url, with_admin=True, **ours)
    port = free_port()
    beats = [project.beat(scheduler=None, wait=False) for _ in range(2)]
    server = project.spawn("web", "-m", "django", "runserver", "--noreload", f"127.0.0.1:{port}")
    for beat in beats:
        beat.wait_for_log(BEAT_READY)
    project.worker()
    site.do(
        f"""
add("steady", interval=every(1))
for name in ("edited", "disabled", "deleted", "cascade"):
    add(name, interval=every(1))
add("hourly", interval=every(1, "hours"), {long_ago})
new_year = CrontabSchedule.objects.create(minute="0", hour="0", day_of_month="1", month_of_year="1")
add("yearly", crontab=new_year, {long_ago})
clocked("clocked", 2)
with transaction.atomic():
    clocked("rolled back", 0)
    time.sleep(1)
    transaction.set_rollback(True)
"""
    )
    for name in ("edited", "disabled", "deleted", "cascade", "hourly", "yearly", "clocked"):
        project.wait_for_runs(1, args=[name])
    site.do(
        """
edited, disabled, deleted, cascade = (
    PeriodicTask.objects.get(name=name) for name in ("edited", "disabled", "deleted", "cascade")
)
edited.args = '["edited again"]'
edited.save()
disabled.enabled = False
disabled.save()
deleted.delete()
cascade.interval.delete()
"""
    )
    site.wait("edited again")
    site.settle()
    ended = {name: len(site.runs(name)) for name in ("edited", "disabled", "deleted", "cascade")}

    server.wait_for_log("Starting development server")
    with scene.chromium() as browser:
        page = browser.new_page(base_url=f"http://127.0.0.1:{port}")
        sign_in(page)
        (every_second,) = execute(
            url, "SELECT interval_id FROM django_celery_beat_periodictask WHERE name = 'steady'"
        )[0]
        save_form(page, "add/", ["page"], name="page", regtask="note", interval=str(every_second))
        site.wait("page")
        beats[0].kill()
        row_id = site.row("page").id
        save_form(page, f"{row_id}/change/", ["page again"])
        site.wait("page again")
        act_on(page, row_id, "disable_tasks")
        act_on(page, site.row("edited").id, "delete_selected")
    # What the killed beat had claimed and not sent goes out when its lease ends.
    unfinished = "SELECT 1 FROM taskq_fires WHERE finished_at IS NULL"
    wait_until(lambda: not execute(url, unfinished), "every fire to have run")
    site.settle()
    ended |= {name: len(site.runs(name)) for name in ("page", "page again", "edited again")}
    site.wait("steady", 3)
    assert beats[1].terminate() == 0
    wait_until(lambda: not execute(url, unfinished), "every fire to have run")

    fires = execute(url, "SELECT task_id, name, slot FROM taskq_fires")
    runs = Counter(run.id for run in project.runs() if run.args != ["before"])
    assert len(site.runs("before")) == 1
    assert runs == Counter({fire.task_id: 1 for fire in fires})
    assert len({(fire.name, fire.slot) for fire in fires}) == len(fires)
    assert site.row("steady").total_run_count == len(site.runs("steady"))
    assert [tuple(site.row(name)[1:]) for name in ("hourly", "clocked")] == [(True, 1), (False, 0)]

    django_beat.write_settings(project, url, with_admin=True, **theirs)
    old_beat = project.beat(scheduler=None, wait=False)
    site.wait("steady", 3)
    old_beat.terminate()

    # A slot of this row is owed here by now, but the row is disabled while no beat runs.
    site.do("PeriodicTask.objects.filter(name='steady').update(enabled=False); clocked('last', 0)")
    django_beat.write_settings(project, url, with_admin=True, **ours)
    project.beat(scheduler=None, wait=False)
    project.wait_for_runs(1, args=["last"])
    assert len(execute(url, "SELECT id FROM taskq_fires")) == len(fires) + 1

    once = dict.fromkeys(("before", "hourly", "yearly", "clocked"), 1)
    expected = ended | once | {"rolled back": 0}
    assert {name: len(site.runs(name)) for name in expected} == expected
