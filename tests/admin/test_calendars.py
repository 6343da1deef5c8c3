"""Calendars, `roll` and `run_at_start` on the pages."""

from celery_taskq_beat import create_schedule


def test_a_schedules_page_has_them(task, operator):
    options = {"exclude": "holidays:NYSE", "roll": "previous", "run_at_start": True}
    handle = create_schedule(task, "0 17 L * *", **options)
    page = operator.open(f"/schedules/{handle.id}").text
    assert "except on NYSE holidays, rolled to the previous open day" in page
    assert "Run at start" in page and "does not cover" not in page
    handle.update("0 17 1 6 *", start_at="2099-01-01")
    assert "does not cover 2101" in operator.open(f"/schedules/{handle.id}").text
