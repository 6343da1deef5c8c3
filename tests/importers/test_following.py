"""Runs `following_cases.py` in a Django project, since a process can have only one."""

import shutil
from pathlib import Path

import pytest

from celery_taskq_beat.errors import ConfigurationError
from celery_taskq_beat.settings import read_settings
from celery_taskq_beat.testing import ManualBeat
from tests.support import django_beat

CASE_TIMEOUT = 60


def run_cases(project, url, *arguments, **settings):
    shutil.copy(Path(__file__).with_name("following_cases.py"), project.folder)
    django_beat.write_settings(project, url, **settings)
    environment = {"CASES_STORE": url, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    options = ["-q", "--tb=short", "-p", "pytest_timeout", f"--timeout={CASE_TIMEOUT}", *arguments]
    project.run("-m", "pytest", "following_cases.py", *options, env=environment, timeout=None)


@pytest.mark.timeout(600)  # It runs dozens of cases, and each has its own limit.
def test_following(project, store_kind, store_url):
    """Every case runs on PostgreSQL. Those that depend on SQL run on the others too."""
    with_own_sql = "each_kind or deletes or open_transaction or bad_row or an_import or switch"
    chosen = () if store_kind == "postgresql" else ("-k", with_own_sql)
    run_cases(project, store_url, *chosen, TIME_ZONE="Asia/Tokyo")


@pytest.mark.parametrize(
    ("store_kind", "use_tz", "is_aware"),
    [("postgresql", False, True), ("mysql", False, False), ("sqlite", True, False)],
)
def test_runs_are_written_back_under_other_zone_settings(project, store_url, use_tz, is_aware):
    zones = {"USE_TZ": use_tz, "DJANGO_CELERY_BEAT_TZ_AWARE": is_aware}
    run_cases(project, store_url, "-k", "as_that_scheduler", TIME_ZONE="Asia/Tokyo", **zones)


@pytest.mark.parametrize("given", ["django-celery-beat", " Django_Celery_Beat "])
def test_the_setting_as_people_spell_it(app, given):
    app.conf.taskq_follow = given
    assert read_settings(app).follow == "django-celery-beat"


def test_nothing_else_can_be_followed(app):
    app.conf.taskq_follow = "redbeat"
    with pytest.raises(ConfigurationError, match="'redbeat'"):
        read_settings(app)


def test_a_beat_without_that_django_app_does_not_start(app):
    app.conf.taskq_follow = "django-celery-beat"
    with ManualBeat(app) as beat, pytest.raises(ConfigurationError, match="INSTALLED_APPS"):
        beat.tick()
