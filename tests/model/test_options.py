"""What follows from an option's one definition."""

from datetime import datetime

from celery import Celery

from celery_taskq_beat.model.options import STORED_OPTIONS
from celery_taskq_beat.model.rows import Definition, ScheduleRow
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.schedules.declarations import Declarations
from celery_taskq_beat.store.tables import schedules


def test_every_option_has_a_field_in_the_rows_and_a_column():
    assert STORED_OPTIONS.keys() < set(Definition._fields) < set(ScheduleRow._fields)
    assert set(Definition._fields) < set(schedules.c.keys())


def test_declarations_keep_the_digests_that_0_2_0_stored():
    app = Celery("digests", set_as_current=False)
    app.conf.beat_schedule = {
        "plain": {"task": "report", "schedule": 60},
        "full": {
            "task": "report",
            "schedule": "0 9 * * 1",
            "timezone": "Asia/Tokyo",
            "jitter": 60,
            "tags": ["a"],
            "exclude": ["2027-12-25"],
            "end_at": datetime(2030, 1, 1),
            "max_runs": 3,
            "description": "d",
            "args": [1],
        },
    }
    declared = Declarations(Runtime.of(app)).by_identity
    assert declared["report", "plain"].digest == "be0f57c8b3f215e7d6fefaa5b2b63344"
    assert declared["report", "full"].digest == "5a333086c8d63d472697b7619e8c297b"
