"""Runs `celery taskq` in this process, through Celery's own root command."""

import json
import shlex

import pytest
from celery.bin.celery import celery
from click.testing import CliRunner

from celery_taskq_beat import Actor
from celery_taskq_beat.testing import ManualBeat

MONDAY = "2027-03-01T08:00:00+00:00"


class Commands:
    def __init__(self, app):
        self._app = app

    def __call__(self, line, *, exits=0, input=None):
        result = CliRunner().invoke(
            celery,
            ["-A", self._app, "taskq", *shlex.split(line)],
            input=input,
            env={"COLUMNS": "80"},
            prog_name="celery",
            catch_exceptions=False,
        )
        assert result.exit_code == exits, result.output
        return result

    def text(self, line, **options):
        """Both streams, with no regard to wrapping."""
        return " ".join(self(line, **options).output.split())

    def json(self, line, **options):
        return json.loads(self(f"{line} --json", **options).stdout)

    def error(self, line):
        error = self(line, exits=1).stderr.splitlines()[-1]
        assert error.startswith("Error: ")
        return error


@pytest.fixture
def app(app):
    @app.task(name="billing.charge", shared=False)
    def charge(*args, **kwargs):
        return None

    @app.task(name="billing.decline", shared=False)
    def decline(message="card declined"):
        raise ValueError(message)

    app.conf.result_expires = None  # or celery.backend_cleanup would be in every listing
    return app


@pytest.fixture
def solo(app):
    @app.task(name="solo", base=Actor, singleton=True, shared=False)
    def solo():
        return None

    return solo


@pytest.fixture
def taskq(app):
    return Commands(app)


@pytest.fixture
def beat(app):
    """It reads the declarations at its first tick."""
    with ManualBeat(app, start=MONDAY) as beat:
        yield beat


@pytest.fixture
def beat_on_each(app, migrated_url):
    with ManualBeat(app, start=MONDAY, url=migrated_url) as beat:
        yield beat
