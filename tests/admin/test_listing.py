"""Order, paging, search and the coming day, on every database."""

from collections import Counter
from datetime import timedelta

import pytest

from celery_taskq_beat import (
    CronScheduleSpec,
    OneOff,
    create_schedule,
    create_schedules,
    schedule_many,
    set_limit,
)
from celery_taskq_beat.reports import lists
from celery_taskq_beat.reports.forecast import forecast
from tests.admin.client import on_every_database

pytestmark = on_every_database


def walk(operator, between=lambda: None, **query):
    return [int(link.rpartition("/")[2]) for link in operator.walk("/schedules", between, **query)]


def test_paging_gives_each_once_by_next_fire(operator, task):
    handles = create_schedules(
        CronScheduleSpec(task, f"{n % 3} 9 * * *", name=f"t{n}", enabled=n % 2, tags=[f"p{n % 4}"])
        for n in range(120)
    )
    handles.sort(key=lambda it: (not it.enabled, it.next_fire_at, it.id))

    assert walk(operator) == [it.id for it in handles]
    assert walk(operator, q="BILL") == walk(operator, actor="bill") == [it.id for it in handles]
    assert walk(operator, tag="p1") == [it.id for it in handles if it.tags == ("p1",)]
    assert walk(operator, state="disabled") == [it.id for it in handles if not it.enabled]
    assert walk(operator, order="name") == [it.id for it in sorted(handles, key=lambda it: it.name)]
    assert walk(operator, order="newest") == sorted((it.id for it in handles), reverse=True)


@pytest.mark.parametrize("order", ["next", "name"])
def test_paging_while_beat_fires_gives_each_once(app, operator, beat, task, order):
    """Between two pages, rows of both fire or skip their slots, and some finish."""
    app.conf.result_expires = None
    capped = app.signature("capped")
    set_limit(capped, 0)
    handles = create_schedules(
        CronScheduleSpec(
            task if n % 5 else capped, 100 + n, name=f"t{n:02}", max_runs=None if n % 7 else 1
        )
        for n in range(80)
    )
    steps = iter((140, 15, 200))

    ids = walk(operator, lambda: beat.advance(next(steps)), order=order)

    handles.sort(key=lambda it: it.next_fire_at if order == "next" else (it.actor, it.name))
    assert ids == [it.id for it in handles]


def test_search_and_filters(app, operator, beat, task):
    app.conf.beat_schedule = {"gone": {"task": "bill", "schedule": 9000}}
    app.conf.result_expires = None
    beat.tick()
    app.conf.beat_schedule = {}
    beat.restart()
    create_schedule(task, "1d", name="Acme 100%", description="Übersicht for the board")
    create_schedule(task, "1d", name="acme_1000", tags=["Gold"])
    create_schedule(app.signature("mail.send"), "1h", name="once", max_runs=1)
    create_schedule(task, "1h", name="struck", payload_factory="json.loads")
    beat.advance(hours=1)

    def names(**wanted):
        return {listed.row.name for listed in lists.browse(app, **wanted).schedules}

    assert names(text="ACME") == {"Acme 100%", "acme_1000"}
    assert names(text="100%") == names(text="übersicht  bill") == {"Acme 100%"}
    assert names(text="e_1") == names(text="gold") == names(tag="Gold") == {"acme_1000"}
    assert names(actor="mail.send") == names(state="finished") == {"once"}
    assert names(state="failing") == {"struck"}
    assert names(state="retired") == {"gone"}
    assert names(text="acme", actor="mail.send") == set()
    assert lists.browse(app).actors == ["bill", "mail.send"]


def test_filters_and_search_reach_every_schedule(operator, task):
    handles = create_schedules(
        CronScheduleSpec(
            task, 3600 + n, name=f"t-{n}", tags=["gold"] * (n % 50 == 49), enabled=n // 50 % 2
        )
        for n in range(3000)
    )

    assert sorted(walk(operator, tag="gold")) == sorted(it.id for it in handles[49::50])
    assert walk(operator, q="2998") == [handles[2998].id]
    assert len(walk(operator, tag="gold", state="disabled", actor="bill")) == 30


@pytest.mark.parametrize("zone", ["UTC", "Asia/Kolkata"])
def test_the_coming_day_is_what_then_fires(app, beat, task, zone):
    app.conf.update(timezone=zone, result_expires=None)
    create_schedule(task, "*/20 9-11 * * *", name="mornings", timezone="America/New_York")
    create_schedule(task, "50min", name="bounded", max_runs=7)
    create_schedule(task, "0 */6 * * *", name="skipped").skip_next()
    create_schedule(task, "1h", name="off").disable()
    schedule_many(OneOff(task, run_in=timedelta(hours=hours)) for hours in (1, 1, 5, 30))

    coming = forecast(app)
    first = coming.hours[0].start
    fired = beat.advance_to(first + timedelta(hours=24, seconds=-1))

    seen = Counter((fire.source, (fire.slot - first) // timedelta(hours=1)) for fire in fired)
    assert [hour[1:] for hour in coming.hours] == [
        (seen["schedule", hour], seen["once", hour]) for hour in range(24)
    ]
    assert first.minute == (0 if zone == "UTC" else 30)
    assert not coming.is_partial


def test_a_large_store_is_counted_in_part_and_says_so(app, operator, task):
    create_schedules(
        CronScheduleSpec(task, "0 20 * * *" if n % 5 == 0 else "0 4 * * *", name=f"t{n}")
        for n in range(2000)
    )
    create_schedule(task, "1s", name="frequent")
    schedule_many(OneOff(task, run_in="2h" if n % 2 else "2d") for n in range(3000))

    hours = {hour.start.hour: hour for hour in forecast(app).hours}

    assert hours[17].slots == 3600
    assert hours[20].slots - 3600 == 400  # some among the soonest, and none counted twice
    assert hours[4].slots - 3600 == 1000  # of 1,600
    assert hours[17].one_offs == 1000  # of 1,500
    text = operator.open("/").text
    assert "At least" in text and "too large to count in full" in text
    assert "1,000+ pending" in text
