"""What the buttons do. A second click on the same form changes nothing more."""

from typing import NamedTuple
from urllib.parse import urlencode

from celery_taskq_beat.admin.pages import Context
from celery_taskq_beat.api import fires
from celery_taskq_beat.api.handle import ScheduleHandle
from celery_taskq_beat.api.one_offs import cancel_scheduled
from celery_taskq_beat.api.schedules import get_schedule_by_id
from celery_taskq_beat.errors import InvalidInput, TaskqError
from celery_taskq_beat.model import values
from celery_taskq_beat.reports.overview import key_story
from celery_taskq_beat.reports.wording import local_time

_RECENT = 20


class Done(NamedTuple):
    page: str
    notice: str


def enable(context: Context, schedule_id: int) -> Done:
    handle = get_schedule_by_id(schedule_id, app=context.app).enable()
    return _done(handle, "Enabled.")


def disable(context: Context, schedule_id: int) -> Done:
    note = context.visit.form.get("note", "").strip() or None
    handle = get_schedule_by_id(schedule_id, app=context.app).disable(note)
    return _done(handle, "Disabled. Nothing fires until it is enabled.")


def skip(context: Context, schedule_id: int) -> Done:
    handle = get_schedule_by_id(schedule_id, app=context.app)
    slot = values.instant("slot", context.visit.form.get("slot", ""))
    try:
        handle.skip_next(slot=slot)
    except InvalidInput:
        if not any((s.slot, s.reason) == (slot, "operator") for s in handle.skipped(_RECENT)):
            raise
    return _done(handle, f"Skipped the slot of {local_time(slot, handle.timezone)}.")


def run(context: Context, schedule_id: int) -> Done:
    handle = get_schedule_by_id(schedule_id, app=context.app)
    key = f"admin:{schedule_id}:{context.nonce}"
    # A fire that fails gives its key back, and it may do so between two clicks.
    fire = next((fire for fire in handle.history(_RECENT) if fire.idempotency_key == key), None)
    fire = fire or handle.run_now(force=_is_forced(context), idempotency_key=key)
    if fire.state == "suppressed":
        return _done(handle, f"Nothing was sent. {fire.error}")
    waiting = " The broker has not taken it yet; a beat will send it." * (fire.state == "unsent")
    return _done(handle, f"Fired as task {fire.task_id}.{waiting}")


def resend(context: Context, fire_id: str) -> Done:
    try:
        new = fires.resend(fire_id, force=_is_forced(context), app=context.app)
    except TaskqError:
        if resent_as := fires.get_fire(fire_id, app=context.app).resent_as:
            return Done(f"/fires/{resent_as}", "Resent already, as this fire.")
        raise
    new_id = new.id
    if new.state == "suppressed":
        return Done(f"/fires/{new_id}", f"Nothing was sent. {new.error}")
    if new_id == fire_id:
        return Done(f"/fires/{new_id}", "Resent as its next copy, under the same task id.")
    return Done(f"/fires/{new_id}", "Resent as this fire, with the same slot and arguments.")


def cancel(context: Context) -> Done:
    key = context.visit.query.get("key", "")
    shown = context.visit.form.get("task_id")
    pending = key_story(context.app, key).pending
    if pending and pending.task_id != shown:
        raise InvalidInput("It has been replaced since the page was shown. Here is the new one.")
    if not (pending and cancel_scheduled(key, app=context.app)):
        story = key_story(context.app, key)
        if any(fire.task_id == shown for fire in story.fires):
            raise InvalidInput("It is too late to cancel: it has fired.")
    return Done(f"/once?{urlencode({'key': key})}", "Cancelled. It will not run.")


def _is_forced(context: Context) -> bool:
    return values.flag("force", context.visit.form.get("force", False))


def _done(handle: ScheduleHandle, notice: str) -> Done:
    return Done(f"/schedules/{handle.id}", notice)
