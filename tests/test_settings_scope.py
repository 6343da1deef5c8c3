"""Which of a project's settings are ours."""

from types import SimpleNamespace

import pytest
from celery import Celery

from celery_taskq_beat import ConfigurationError
from celery_taskq_beat.settings import read_settings

pytestmark = pytest.mark.usefixtures("app")  # It clears the variable TASKQ_URL.


def app_with(namespace=None, **settings):
    app = Celery(set_as_current=False)
    app.config_from_object(SimpleNamespace(**settings), namespace=namespace)
    return app


@pytest.mark.parametrize("name", ["CELERY_TASKQ_URL", "TASKQ_URL", "taskq_url"])
def test_old_style_settings_need_no_namespace(name):
    app = app_with(BROKER_URL="memory://", CELERY_TIMEZONE="UTC", **{name: "mysql://db/app"})
    assert read_settings(app).url == "mysql://db/app"


def test_the_prefixed_name_wins_and_is_checked():
    app = app_with(TASKQ_URL="https://other", CELERY_TASKQ_URL="mysql://db/app")
    assert read_settings(app).url == "mysql://db/app"
    with pytest.raises(ConfigurationError, match="Did you mean 'CELERY_TASKQ_URL'"):
        read_settings(app_with(CELERY_TASKQ_URI="x"))


@pytest.mark.parametrize("namespace", ["CELERY", None])
def test_a_projects_own_setting_is_ignored(namespace, caplog):
    app = app_with(namespace, TASKQ_WORKERS=4, CELERY_TASKQ_URL="mysql://db/app")
    assert read_settings(app).url == "mysql://db/app"
    assert caplog.messages == []


@pytest.mark.parametrize(("namespace", "name"), [("CELERY", "TASKQ_URL"), (None, "TASKQ_URI")])
def test_an_ignored_setting_that_looks_like_ours_is_pointed_out(namespace, name, caplog):
    assert read_settings(app_with(namespace, **{name: "mysql://u:hunter2@db/app"})).url is None
    [message] = caplog.messages
    assert f"{name!r} is ignored" in message and "hunter2" not in message


def test_what_is_set_on_the_app_counts_under_a_namespace():
    app = app_with("CELERY", TASKQ_SCHEMA="the project's own")
    app.conf.taskq_url = "mysql://db/app"
    settings = read_settings(app)
    assert (settings.url, settings.schema) == ("mysql://db/app", None)
