from datetime import timedelta
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from celery import Celery

from celery_taskq_beat import ConfigurationError, Scheduler
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.settings import read_settings
from celery_taskq_beat.store.engine.database import masked, parse_url

POSTGRESQL_DRIVER = "psycopg" if find_spec("psycopg") else "psycopg2"


def test_settings_follow_the_namespace():
    class DjangoSettings:
        CELERY_TASKQ_URL = " postgres://db/app\n"
        CELERY_TASKQ_AUTO_MIGRATE = "False"
        CELERY_TASKQ_HISTORY_RETENTION = "30 days"

    app = Celery(set_as_current=False)
    app.config_from_object(DjangoSettings, namespace="CELERY")
    settings = read_settings(app)
    assert (settings.url, settings.auto_migrate) == ("postgres://db/app", False)
    assert settings.history_retention == timedelta(days=30)
    DjangoSettings.CELERY_TASKQ_SHEMA = "x"
    with pytest.raises(ConfigurationError, match="Did you mean 'CELERY_TASKQ_SCHEMA'"):
        read_settings(app)


def test_the_setting_beats_the_variable_which_beats_the_default_file(app, monkeypatch, tmp_path):
    assert str(Runtime.of(app).database) == f"{tmp_path}/celerybeat-schedule.sqlite3"
    monkeypatch.setenv("TASKQ_URL", "mysql://from/variable")
    assert str(Runtime.of(app).database) == "mysql://from/variable"
    app.conf.taskq_url = "postgresql://from/setting"
    assert str(Runtime.of(app).database) == "postgresql://from/setting"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"taskq_uri": "x"}, "Did you mean 'taskq_url'"),
        ({"taskq_tick_interval": 0}, "taskq_tick_interval is 0"),
        ({"taskq_retry_delay": "soon"}, "'soon' is not a duration"),
        ({"taskq_factory_concurrency": 1.5}, "whole number"),
        ({"taskq_auto_migrate": "maybe"}, "True or False"),
        ({"taskq_schema": "jobs"}, "SQLite has no schemas"),
        ({"taskq_url": "user:hunter2 at db"}, "not a database URL"),
        ({"taskq_url": "postgresql://u:hunter2@db:port/x"}, "not a database URL"),
        ({"taskq_url": "postgresql://u:p@hunter2@db/x"}, "%40"),
        ({"taskq_url": "postgersql://u:hunter2@db/x"}, "Did you mean 'postgresql'"),
        ({"taskq_url": "sqlite://"}, "names no file"),
        ({"taskq_url": "postgresql+pg9000://u:hunter2@127.0.0.1/x"}, "pg9000"),
        ({"taskq_engine_options": {"pool_sise": 1}}, "pool_sise"),
    ],
)
def test_a_bad_setting_is_named_without_the_password(app, settings, words):
    app.conf.update(settings)
    with pytest.raises(ConfigurationError, match=words) as raised:
        _ = Runtime.of(app).database.engine
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("given", "driver"),
    [
        ("postgres://h/d", f"postgresql+{POSTGRESQL_DRIVER}"),
        ("PostgreSQL+asyncpg://h/d", f"postgresql+{POSTGRESQL_DRIVER}"),
        ("mysql://h/d", "mysql+pymysql"),
        ("mariadb+asyncmy://h/d", "mariadb+pymysql"),
        ("sqlite+aiosqlite:///d", "sqlite+pysqlite"),
    ],
)
def test_urls_get_a_blocking_driver(given, driver):
    assert parse_url(given).drivername == driver


def test_passwords_are_masked():
    url = parse_url("postgresql://user:hunter2@db/app?sslpassword=hunter2&sslmode=require")
    assert masked(url) == "postgresql://user:***@db/app?sslmode=require&sslpassword=***"


def test_the_scheduler_for_the_banner_does_no_io(app, tmp_path):
    scheduler = Scheduler(app, schedule_filename="state", lazy=True)
    assert f"{tmp_path}/state.sqlite3" in scheduler.info
    assert list(tmp_path.iterdir()) == []


def app_with(namespace=None, **settings):
    app = Celery(set_as_current=False)
    app.config_from_object(SimpleNamespace(**settings), namespace=namespace)
    return app


@pytest.mark.parametrize("name", ["CELERY_TASKQ_URL", "TASKQ_URL", "taskq_url"])
@pytest.mark.usefixtures("app")  # It clears the variable TASKQ_URL.
def test_old_style_settings_need_no_namespace(name):
    app = app_with(BROKER_URL="memory://", CELERY_TIMEZONE="UTC", **{name: "mysql://db/app"})
    assert read_settings(app).url == "mysql://db/app"


@pytest.mark.usefixtures("app")
def test_the_prefixed_name_wins_and_is_checked():
    app = app_with(TASKQ_URL="https://other", CELERY_TASKQ_URL="mysql://db/app")
    assert read_settings(app).url == "mysql://db/app"
    with pytest.raises(ConfigurationError, match="Did you mean 'CELERY_TASKQ_URL'"):
        read_settings(app_with(CELERY_TASKQ_URI="x"))


@pytest.mark.parametrize("namespace", ["CELERY", None])
@pytest.mark.usefixtures("app")
def test_a_projects_own_setting_is_ignored(namespace, caplog):
    app = app_with(namespace, TASKQ_WORKERS=4, CELERY_TASKQ_URL="mysql://db/app")
    assert read_settings(app).url == "mysql://db/app"
    assert caplog.messages == []


@pytest.mark.parametrize(("namespace", "name"), [("CELERY", "TASKQ_URL"), (None, "TASKQ_URI")])
@pytest.mark.usefixtures("app")
def test_an_ignored_setting_that_looks_like_ours_is_pointed_out(namespace, name, caplog):
    assert read_settings(app_with(namespace, **{name: "mysql://u:hunter2@db/app"})).url is None
    [message] = caplog.messages
    assert f"{name!r} is ignored" in message and "hunter2" not in message


@pytest.mark.usefixtures("app")
def test_what_is_set_on_the_app_counts_under_a_namespace():
    app = app_with("CELERY", TASKQ_SCHEMA="the project's own")
    app.conf.taskq_url = "mysql://db/app"
    settings = read_settings(app)
    assert (settings.url, settings.schema) == ("mysql://db/app", None)
