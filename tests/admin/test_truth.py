"""Each action says what came of it, and acts neither twice nor on what its page did not show."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_taskq_beat import (
    StoreUnavailable,
    acting_as,
    cancel_scheduled,
    create_schedule,
    list_pauses,
    list_scheduled,
    pause,
    reschedule,
    schedule_once,
)
from celery_taskq_beat.admin import asgi_app, receipts
from celery_taskq_beat.api.handle import ScheduleHandle
from celery_taskq_beat.store import tables
from tests.admin.client import Operator, client_of, on_every_database
from tests.admin.scene import TOKEN
from tests.support.databases import execute


@pytest.fixture
def handle(task):
    return create_schedule(task, "0 * * * *")


@pytest.fixture
def form_of(operator, handle):
    return lambda verb: operator.open(f"/schedules/{handle.id}").form(verb)


@pytest.fixture
def one_off(operator, task):
    schedule_once(task, run_in="1h", run_key="key")
    return operator.open("/once", key="key")


@on_every_database
def test_a_repeat_on_another_server_waits_for_the_first(
    app, operator, handle, form_of, monkeypatch
):
    has_begun, may_end, run_now = threading.Event(), threading.Event(), ScheduleHandle.run_now

    def slowly(self, **options):
        has_begun.set()
        assert may_end.wait(60)
        return run_now(self, **options)

    monkeypatch.setattr(ScheduleHandle, "run_now", slowly)
    elsewhere = Operator(client_of(asgi_app(app, token=TOKEN, actions=True)))
    form, elsewhere.client.cookies = form_of("run"), operator.client.cookies
    with ThreadPoolExecutor() as pool:
        first = pool.submit(operator.submit, form)
        assert has_begun.wait(60)
        with monkeypatch.context() as impatient:
            impatient.setattr(receipts, "PATIENCE_SECONDS", 0)
            assert "not known whether this was done" in elsewhere.submit(form).text
        second = pool.submit(elsewhere.submit, form)
        may_end.set()

    [fire] = handle.history()
    assert fire.task_id in first.result().text
    assert f"Done already, and not repeated. Stored as task {fire.task_id}" in second.result().text


def test_the_question_lapses_and_old_receipts_go(operator, beat, migrated_url, handle, form_of):
    operator.submit(form_of("run"))
    beat.clock.advance(minutes=16)
    assert operator.submit(form_of("run")).status == 200
    beat.clock.advance(days=8)
    operator.submit(form_of("run"))

    assert len(handle.history()) == 3
    assert len(execute(migrated_url, tables.receipts.select())) == 1


def test_a_row_that_an_action_brings_under_the_pointer_asks(operator, beat, handle, form_of):
    handle.update(static_payload={"error": "declined"})
    beat.run(*beat.advance(hours=1))

    question = operator.submit(operator.submit(form_of("disable")).form("resend"))
    assert "Resend this fire?" in question.text and not beat.tick()
    operator.submit(question.form("resend"))
    assert len(beat.tick()) == 1


def test_a_store_that_fails_in_mid_action_leaves_it_unknown(operator, handle, form_of, monkeypatch):
    run_now = ScheduleHandle.run_now

    def answer_lost(self, **options):
        run_now(self, **options)
        raise StoreUnavailable("The connection was lost.")

    monkeypatch.setattr(ScheduleHandle, "run_now", answer_lost)
    monkeypatch.setattr(receipts, "PATIENCE_SECONDS", 0)
    form = form_of("run")

    for page in (operator.submit(form), operator.submit(form)):
        assert (page.status, "not known whether this was done" in page.text) == (503, True)
        assert f"/schedules/{handle.id}" in page.links()
    assert "Whether it took effect is not known" in operator.submit(form_of("run")).text
    assert len(handle.history()) == 1


def test_a_button_while_signed_out_says_so_and_leads_back(operator, handle, form_of):
    form = form_of("run")
    operator.submit(operator.open("/").form("sign-out"))

    refusal = operator.submit(form)
    page = operator.submit(refusal.form("sign-in"), token=TOKEN)

    assert "Nothing was done, because you were signed out" in refusal.text
    assert page.response.url.path == f"/schedules/{handle.id}"
    assert not handle.history()


def test_a_button_of_a_deleted_schedule_does_nothing(operator, handle, form_of):
    form = form_of("run")
    handle.delete()
    page = operator.submit(form)
    assert (page.status, "Nothing was done" in page.text) == (404, True)


@on_every_database
def test_a_stale_page_shows_a_colleagues_disable_and_asks(operator, handle, form_of):
    disable = form_of("disable")
    handle.disable("old reason")
    enable = form_of("enable")
    with acting_as("maria"):
        handle.disable("fraud check")

    for form in (disable, enable):
        question = operator.submit(form)
        assert "fraud check. That was done just now, by maria" in question.text
        assert handle.refresh().disabled_note == "fraud check"

    handle.disable("court order")
    question = operator.submit(question.form("enable"))
    assert "court order" in question.text and not handle.refresh().enabled
    operator.submit(question.form("enable"))
    assert handle.refresh().enabled


@pytest.mark.parametrize("catch_up", [False, True])
def test_enabling_skips_or_catches_up(operator, beat, handle, form_of, catch_up):
    handle.disable()
    beat.advance(hours=1)

    page = operator.submit(form_of("enable"), **({"catch_up": "true"} if catch_up else {}))

    assert [fired.slot.hour for fired in beat.tick()] == [16] * catch_up
    assert ("Enabled. Skipped the slot of 2027-03-01 16:00" in page.text) != catch_up


@on_every_database
def test_unskip_gives_back_only_the_slot_that_was_shown(operator, handle, form_of):
    handle.skip_next()
    stale = form_of("unskip")
    handle.skip_next()

    assert "no longer the latest" in operator.submit(stale).text
    assert handle.refresh().next_slot.hour == 18
    assert "17:00 UTC is no longer skipped" in operator.submit(form_of("unskip")).text
    assert "Do it again?" in operator.submit(form_of("unskip")).text
    assert handle.refresh().next_slot.hour == 17


@on_every_database
def test_a_one_off_moves_and_runs_now(operator, beat, one_off):
    refusal = operator.submit(one_off.form("move"), to="03/04/2027")
    assert "is ambiguous" in refusal.text and refusal.form("move").fields["to"] == "03/04/2027"
    assert "That time has passed" in operator.submit(one_off.form("move"), to="today 9am").text

    page = operator.submit(one_off.form("move"), to="Tomorrow 9am")
    assert "Moved to Tue 2027-03-02 09:00 UTC" in page.text
    assert not beat.advance(hours=2)

    assert "It now runs at 2027-03-02 09:00" in operator.submit(one_off.form("run")).text
    assert "left for a beat to fire" in operator.submit(page.form("run")).text
    assert [fired.run_key for fired in beat.tick()] == ["key"]
    assert (
        "too late to move it: it has fired" in operator.submit(page.form("move"), to="in 1h").text
    )
    assert not list(list_scheduled())


def test_run_now_says_what_holds_a_one_off(operator, beat, task, one_off):
    beat.clock.advance(minutes=5)
    assert "no beat is alive" in operator.submit(one_off.form("run")).text
    pause(task)
    assert "a pause holds it" in operator.submit(operator.open("/once?key=key").form("run")).text


@pytest.mark.parametrize("is_replaced", [False, True])
def test_cancel_is_too_late_for_one_that_was_moved_and_fired(
    operator, beat, task, one_off, is_replaced
):
    schedule_once(task, run_in=0, run_key="key") if is_replaced else reschedule("key", run_in=0)
    beat.tick()

    page = operator.submit(one_off.form("cancel"))

    assert (page.status, "too late to cancel: it has fired" in page.text) == (409, True)


def test_a_cancelled_one_off_says_when_and_by_whom(operator, one_off):
    with acting_as("maria"):
        cancel_scheduled("key")

    assert "cancelled at 2027-03-01 15:10 UTC, by maria" in operator.open("/once?key=key").text
    assert "it was cancelled by maria" in operator.submit(one_off.form("run")).text


@on_every_database
def test_pause_and_resume(operator, beat, task, handle):
    stale = operator.open("/").form("pause")
    assert "Did you mean 'bill'" in operator.submit(stale, actor="bil").text
    page = operator.submit(operator.open("/").form("pause"), note="db upgrade", until="in 3h")
    assert "Everything is paused until 2027-03-01 18:10 UTC" in page.text
    assert not beat.advance(hours=1)
    assert "paused" in operator.open("/schedules").text
    assert "It is paused already" in operator.submit(stale).text

    pause(note="not yet!")
    pause(task)
    question = operator.submit(page.form("resume"))
    assert "not yet!" in question.text and len(list_pauses()) == 2
    page = operator.submit(question.form("resume"))
    assert "Ended the pause of everything. Still paused: bill." in page.text
    operator.submit(page.form("resume"))
    assert [fired.slot.hour for fired in beat.tick()] == [16]
