"""The public API as a typed program uses it. mypy checks this file; nothing runs it."""

from datetime import datetime, timedelta
from typing import assert_type

from celery_taskq_beat import (
    CronScheduleSpec,
    Fire,
    ScheduleHandle,
    aio,
    cancel_scheduled,
    create_schedule,
    cron,
    current_fire,
    schedule_once,
)


def plain() -> None:
    assert_type(cron("@daily", "report", timezone="UTC"), CronScheduleSpec)
    handle = create_schedule("report", timedelta(minutes=5), name="acme")
    assert_type(handle.disable(note="unpaid"), ScheduleHandle)
    assert_type(handle.jitter, timedelta)
    assert_type(handle.tags, tuple[str, ...])
    assert_type(handle.payload_factory, str | None)
    CronScheduleSpec("report", "@daily", jitter=60, tags=["trial"], payload_factory=dict)
    CronScheduleSpec("report", "@daily", overlap="sometimes")  # type: ignore[arg-type]
    CronScheduleSpec("report", "@daily", jiter=60)  # type: ignore[call-arg]
    assert_type(handle.next_slots(3), list[datetime])
    assert_type(handle.history(), list[Fire])
    assert_type(schedule_once("close", 7, run_in=60, run_key="close:7").run_at, datetime)
    assert_type(cancel_scheduled("close:7"), bool)
    if fire := current_fire():
        assert_type(fire.slot, datetime)


async def awaited() -> None:
    assert_type((await aio.schedule_once("close", run_in=60)).replaced, bool)
    async for handle in aio.list_schedules(tag="billing"):
        assert_type(handle.next_slot, datetime | None)
