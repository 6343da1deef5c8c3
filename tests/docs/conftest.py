import pytest


@pytest.fixture(autouse=True)
def _no_shared_tasks(monkeypatch):
    """A task in an example would otherwise join every later app."""
    monkeypatch.setattr("celery.app.base.connect_on_app_finalize", lambda _: None)
