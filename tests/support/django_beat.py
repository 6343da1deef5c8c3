"""Makes a `Project` a Django project with the real django-celery-beat, and its admin."""

from sqlalchemy import make_url

from celery_taskq_beat.store.engine.database import parse_url
from tests.support import services

THEIR_SCHEDULER = "django_celery_beat.schedulers:DatabaseScheduler"

_ENGINES = {"postgresql": "postgresql", "mysql": "mysql", "sqlite": "sqlite3"}
# Django takes psycopg 3 if it can import it, and for MySQL only what is named MySQLdb.
_DRIVER_CHOICES = {
    "psycopg2": "import sys; sys.modules['psycopg'] = None",
    "pymysql": "import pymysql; pymysql.install_as_MySQLdb()",
}
_ADMIN = """
INSTALLED_APPS += [
    f"django.contrib.{name}"
    for name in ("admin", "auth", "contenttypes", "sessions", "messages", "staticfiles")
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
_PROCESSORS = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
]
TEMPLATES = [{
    "BACKEND": "django.template.backends.django.DjangoTemplates",
    "APP_DIRS": True,
    "OPTIONS": {"context_processors": _PROCESSORS},
}]
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
ROOT_URLCONF, STATIC_URL, DEBUG = "site_urls", "/static/", True
"""
_URLS = """
from django.contrib import admin
from django.urls import path

import proj

urlpatterns = [path("admin/", admin.site.urls)]
"""


def write_settings(project, url, *, with_admin=False, **more):
    parsed = make_url(url)
    database = {
        "ENGINE": f"django.db.backends.{_ENGINES[parsed.get_backend_name()]}",
        "NAME": parsed.database,
        "USER": parsed.username or "",
        "PASSWORD": parsed.password or "",
        "HOST": parsed.host or "",
        "PORT": parsed.port or "",
        "CONN_MAX_AGE": None,
        "DISABLE_SERVER_SIDE_CURSORS": services.is_behind_a_pooler("postgresql"),
    }
    settings = {
        "SECRET_KEY": "not a secret",
        "INSTALLED_APPS": ["django_celery_beat"],
        "USE_TZ": True,
        "TIME_ZONE": "UTC",
        "DATABASES": {"default": database},
    } | more
    lines = [_DRIVER_CHOICES.get(parse_url(url).get_driver_name(), "")]
    lines += [f"{name} = {value!r}" for name, value in settings.items()]
    if with_admin:
        lines.append(_ADMIN)
        (project.folder / "site_urls.py").write_text(_URLS)
    (project.folder / "site_settings.py").write_text("\n".join(lines))
    project.env["DJANGO_SETTINGS_MODULE"] = "site_settings"


def set_up(project, url, **settings):
    write_settings(project, url, **settings)
    project.run("-m", "django", "migrate")
