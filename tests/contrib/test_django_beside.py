"""Beat in a Django project: users' queries in beat, and django-celery-beat left installed."""

import re
from pathlib import Path

import pytest
from sqlalchemy import make_url, text

from tests.support import services
from tests.support.databases import execute
from tests.support.django_site import entry_of
from tests.support.marks import on_postgresql, without_a_pooler

ROOT = Path(__file__).parents[2]

QUERIES_EVERYWHERE = """
import django
from asgiref.sync import sync_to_async
from celery.beat import BeatLazyFunc
from celery.schedules import schedule
from django.conf import settings
from django.db import connection

from celery_taskq_beat import signals

settings.configure(DATABASES={"default": DATABASE})
django.setup()

def query(place):
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")
    record("query", place=place)

class Asking(schedule):
    def is_due(self, last_run_at):
        query("is_due")
        return super().is_due(last_run_at)

def route(*_args, **_options):
    query("router")

@signals.cron_fired.connect
def receive(**_):
    query("receiver")

async def factory():
    await sync_to_async(query)("async factory")
    return {}

app.conf.task_routes = [route]
app.conf.beat_schedule = {
    "class": {"task": "note", "schedule": Asking(0.3)},
    "lazy": {"task": "note", "schedule": 0.3, "args": [BeatLazyFunc(query, "lazy")]},
    "async": {"task": "note", "schedule": 0.3, "payload_factory": "proj.factory"},
}
"""


@on_postgresql
@without_a_pooler
def test_users_queries_go_on_after_the_server_drops_their_sessions(project, store_url):
    database = entry_of(store_url, CONN_MAX_AGE=None)
    project.write(f"DATABASE = {database!r}\n{QUERIES_EVERYWHERE}", taskq_retry_delay=0.3).beat()
    places = ("is_due", "router", "receiver", "lazy", "async factory")
    for place in places:
        project.wait_for_runs(1, "query", place=place)

    execute(
        services.admin_url_of("postgresql"),
        text("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = :name"),
        {"name": make_url(store_url).database},
    )

    for place in places:
        project.wait_for_runs(len(project.runs("query", place=place)) + 2, "query", place=place)


def test_the_manuals_scheduler_keeps_django_celery_beats_admin_working(project):
    pytest.importorskip("django_celery_beat")
    pages = [ROOT / "docs/django.md", *ROOT.glob("examples/*/*/settings.py")]
    [value] = {re.search(r'CELERY_BEAT_SCHEDULER = "(.*)"', p.read_text())[1] for p in pages}
    project.write(
        f"""
        import django
        from django.conf import settings

        settings.configure(
            CELERY_BEAT_SCHEDULER={value!r},
            SECRET_KEY="test",
            ALLOWED_HOSTS=["testserver"],
            ROOT_URLCONF="proj",
            STATIC_URL="/static/",
            DATABASES={{"default": {{"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}}},
            INSTALLED_APPS=[
                *(f"django.contrib.{{name}}" for name in ("admin", "auth", "contenttypes")),
                *("django.contrib.sessions", "django_celery_beat"),
            ],
            MIDDLEWARE=[
                "django.contrib.sessions.middleware.SessionMiddleware",
                "django.contrib.auth.middleware.AuthenticationMiddleware",
            ],
            TEMPLATES=[
                {{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}}
            ],
        )
        django.setup()
        from django.contrib import admin
        from django.urls import path

        urlpatterns = [path("", admin.site.urls)]
        """
    )
    done = project.python(
        """
        from celery.beat import Service
        from django.contrib.auth.models import User
        from django.core.management import call_command
        from django.test import Client

        call_command("migrate", verbosity=0)
        client = Client()
        client.force_login(User.objects.create_superuser("operator"))
        print(client.get("/django_celery_beat/periodictask/").status_code)
        service = Service(app, scheduler_cls=settings.CELERY_BEAT_SCHEDULER)
        print(type(service.get_scheduler(lazy=True)).__module__.partition(".")[0])
        """
    )
    assert done.stdout.split() == ["200", "celery_taskq_beat"]
