"""The manual's examples run, its links lead somewhere, and its references are whole."""

import dataclasses
import re

import pytest
from sqlalchemy import create_engine
from sqlalchemy.orm import Session

import celery_taskq_beat
from celery_taskq_beat import Change, CurrentFire, Fire, Pause, ScheduledEntry, SyncResult
from celery_taskq_beat.model import Skip
from celery_taskq_beat.model.options import OPTIONS
from celery_taskq_beat.settings import Settings
from celery_taskq_beat.testing import ManualBeat
from tests.docs.pages import ROOT, run_examples

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNABLE = ["operating", "quickstart", "schedules", "one-offs", "factories", "admission", "audit"]


@pytest.fixture
def taskq_app(app):
    return app


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in RUNNABLE)])
def test_examples_run(app, tmp_path, page, caplog):
    url = f"sqlite:///{tmp_path}/store"
    engine = create_engine(url)
    with ManualBeat(app, url=url) as beat:
        run_examples(ROOT / page, app=app, engine=engine, Session=Session)
        beat.tick()
    engine.dispose()
    assert "will not run" not in caplog.text


def test_the_testing_example_passes(app, taskq_beat):
    names = run_examples(ROOT / "docs/testing.md", app=app)
    names["test_the_reminder_goes_out_after_two_days"](taskq_beat)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        anchors = {re.sub(r"[^\w\- ]", "", h).lower().replace(" ", "-") for h in headings}
        if not target.exists() or (anchor and anchor not in anchors):
            broken.append((path, anchor))
    assert broken == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("docs/settings.md", [f"`taskq_{each.name}`" for each in dataclasses.fields(Settings)]),
        ("docs/schedules.md", [f"| `{name}` |" for name in OPTIONS]),
        (
            "docs/python.md",
            [f"::: celery_taskq_beat.{name}\n" for name in celery_taskq_beat.__all__],
        ),
        ("README.md", [f"(docs/{page.name})" for page in PAGES[1:]]),
    ],
)
def test_references_are_whole(page, names):
    text = (ROOT / page).read_text()
    assert [name for name in names if name not in text] == []


def test_every_public_name_has_a_description():
    """A dataclass with no docstring gets its signature for one."""
    docs = {name: getattr(celery_taskq_beat, name).__doc__ for name in celery_taskq_beat.__all__}
    assert [name for name, doc in docs.items() if not doc or doc.startswith(f"{name}(")] == []


@pytest.mark.parametrize(
    "record", [Change, CurrentFire, Fire, Pause, ScheduledEntry, Skip, SyncResult]
)
def test_every_field_of_a_record_has_a_description(record):
    """The reference shows a record's docstring, and none of its members."""
    assert [name for name in record.__annotations__ if f" {name}: " not in record.__doc__] == []


def test_every_public_name_loads():
    assert all(getattr(celery_taskq_beat, name).__name__ == name for name in dir(celery_taskq_beat))
