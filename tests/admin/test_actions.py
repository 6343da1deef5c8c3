"""What the buttons do, and what a post without the right to do it does not."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_taskq_beat import create_schedule, list_fires, list_scheduled, schedule_once, set_limit
from celery_taskq_beat.admin import asgi_app
from tests.admin.client import Operator, client_of, on_every_database
from tests.admin.scene import TOKEN


@pytest.fixture
def handle(task):
    return create_schedule(task, "0 * * * *", args=[7], overlap="skip")


def form_of(operator, handle, verb):
    return operator.open(f"/schedules/{handle.id}").form(verb)


def double_click(operator, form):
    with ThreadPoolExecutor() as pool:
        return [page.status for page in pool.map(operator.submit, [form, form])]


def test_disable_and_enable(operator, handle, caplog):
    caplog.set_level(logging.INFO, "celery_taskq_beat.admin")
    page = operator.submit(form_of(operator, handle, "disable"), note=" unpaid ")
    assert (handle.refresh().disabled_by, handle.disabled_note) == ("operator", "unpaid")
    assert "Nothing fires until" in page.text
    assert "Nothing fires until" not in operator.open(f"/schedules/{handle.id}").text

    operator.submit(page.form("enable"))
    assert handle.refresh().enabled
    assert f"admin: /schedules/{handle.id}/enable" in caplog.text


@on_every_database
def test_a_double_click_fires_once_and_a_new_form_asks(operator, task):
    handle = create_schedule(task, "1h")
    assert double_click(operator, form_of(operator, handle, "run")) == [200, 200]
    assert len(handle.history()) == 1

    question = operator.submit(form_of(operator, handle, "run"))
    assert f"was pressed just now. Stored as task {handle.history()[0].task_id}" in question.text
    assert len(handle.history()) == 1

    assert double_click(operator, question.form("run")) == [200, 200]
    assert len(handle.history()) == 2


def test_a_double_click_fires_once_though_the_task_fails_in_between(operator, beat, task):
    handle = create_schedule(task, "1h", static_payload={"error": "at once"})
    form = form_of(operator, handle, "run")
    operator.submit(form)
    beat.run(*beat.tick())
    operator.submit(form)

    assert [fire.state for fire in handle.history()] == ["failed"]


@on_every_database
def test_a_double_click_skips_one_slot(operator, handle):
    assert double_click(operator, form_of(operator, handle, "skip")) == [200, 200]
    assert handle.refresh().next_slot.hour == 17


def test_a_stale_page_skips_nothing(operator, beat, handle):
    form = form_of(operator, handle, "skip")
    beat.advance(hours=1)

    page = operator.submit(form)

    assert (page.status, "no longer owes" in page.text) == (409, True)
    assert not handle.skipped()


@on_every_database
def test_a_double_click_resends_once(operator, beat, task):
    schedule_once(task, error="declined", run_in=0, run_key="key")
    beat.run(*beat.tick())

    assert double_click(operator, operator.open("/once?key=key").form("resend")) == [200, 200]
    assert [fired.kwargs for fired in beat.tick()] == [{"error": "declined"}]


def test_cancel_takes_only_what_the_page_showed(operator, beat, task):
    def shown(key):
        schedule_once(task, run_in=60, run_key=key)
        return operator.open("/once", key=key).form("cancel")

    in_time, too_late, stale = map(shown, ("a&b\nc", "late", "moved"))
    schedule_once(task, run_in=90, run_key="moved")

    assert double_click(operator, in_time) == [200, 200]
    assert "has been replaced" in operator.submit(stale).text
    assert [fired.run_key for fired in beat.advance(90)] == ["late", "moved"]
    assert "too late to cancel" in operator.submit(too_late).text


def test_a_cap_refuses_with_its_reason(operator, handle, task):
    set_limit(task, 0)

    page = operator.submit(form_of(operator, handle, "run"), force="true")

    assert (page.status, "reached its cap of 0" in page.text) == (409, True)
    assert "Force the run" not in page.text
    assert not handle.history()


def test_an_overlap_refuses_until_forced(operator, handle):
    handle.run_now()

    page = operator.submit(form_of(operator, handle, "run"))
    assert "previous fire" in page.text
    assert len(handle.history()) == 1

    operator.submit(page.form("run"))
    assert len(handle.history()) == 2


def test_a_form_cannot_set_the_task_or_its_arguments(operator, beat, handle):
    extra = {"actor": "other", "args": "[1]", "kwargs": "{}", "payload_factory": "json.loads"}
    operator.submit(form_of(operator, handle, "run"), **extra)

    assert [(fired.actor, list(fired.args)) for fired in beat.tick()] == [("bill", [7])]


@pytest.fixture
def forms(operator, beat, task):
    """One of every action."""
    on = create_schedule(task, "1h", static_payload={"error": "declined"})
    off = create_schedule(task, "1h", name="off").disable()
    schedule_once(task, run_in="1d", run_key="key")
    beat.run(*beat.advance(hours=1))

    def everything():
        return on.refresh().row, off.refresh().row, list(list_fires()), list(list_scheduled())

    before = everything()
    yield [
        *(form_of(operator, on, verb) for verb in ("disable", "skip", "run", "resend")),
        form_of(operator, off, "enable"),
        operator.open("/once?key=key").form("cancel"),
    ]
    assert everything() == before


def test_nothing_is_done_without_signing_in(operator, forms):
    operator.submit(operator.open("/").form("sign-out"))
    assert {operator.submit(form).status for form in forms} == {401}


def test_nothing_is_done_without_this_browsers_form_token(app, operator, forms):
    another = Operator(client_of(asgi_app(app, token=TOKEN))).sign_in()
    theirs = another.open("/").form("sign-out").fields["csrf_token"]

    for token in ("", ".", "é.é", theirs):
        assert {operator.submit(form, csrf_token=token).status for form in forms} == {403}


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "http://localhost:3000"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}],
)
def test_nothing_is_done_for_another_site(operator, forms, headers):
    assert {operator.submit(form, headers).status for form in forms} == {403}


def test_nothing_is_done_by_get(operator, forms):
    for form in forms:
        assert operator.client.get(form.action, params=form.fields).history  # It only redirects.


def test_nothing_is_done_unless_actions_are_switched_on(app, operator, forms):
    reader = Operator(client_of(asgi_app(app, token=TOKEN)))
    reader.client.cookies = operator.client.cookies

    for form in forms:
        page = reader.submit(form)
        assert (page.status, "read-only" in page.text) == (403, True)
        shown = reader.open(form.action)
        assert {it.action for it in shown.forms} <= {"/sign-out"}
