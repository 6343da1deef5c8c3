import pytest

from celery_taskq_beat.testing import ManualBeat
from tests.importers.support import NOW


@pytest.fixture
def app(app):
    app.conf.update(timezone="Asia/Tokyo", result_expires=None)

    @app.task(name="note", shared=False)
    def note(*args, **kwargs):
        pass

    @app.task(name="bill", shared=False)
    def bill(customer):
        pass

    return app


@pytest.fixture
def beat(app):
    """On a scratch store. It reads the app's declarations at its first tick."""
    with ManualBeat(app, start=NOW) as beat:
        yield beat


@pytest.fixture
def beat_on_each_store(app, migrated_url):
    with ManualBeat(app, start=NOW, url=migrated_url) as beat:
        yield beat
