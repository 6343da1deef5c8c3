"""Plans due schedules, with no transaction open."""

from collections.abc import Sequence
from datetime import datetime

from celery_taskq_beat import values
from celery_taskq_beat.beat.local import owed_by
from celery_taskq_beat.declarations.collect import Declarations
from celery_taskq_beat.rows import ScheduleRow
from celery_taskq_beat.rules.calendar_changes import on_todays_calendar
from celery_taskq_beat.rules.catch_up import Owed
from celery_taskq_beat.rules.outcome import Plan
from celery_taskq_beat.rules.plan import Planner
from celery_taskq_beat.rules.position import rezoned
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store.bulk import LIGHT_PAYLOAD


def plan_rows(
    runtime: Runtime,
    declarations: Declarations,
    rows: Sequence[ScheduleRow],
    now: datetime,
    batch_size: int,
) -> list[Plan]:
    """A plan that needs a factory comes back with neither a call nor an error.

    Rows that only another release of the code declares are left to its beats.
    """
    planner = Planner(now, runtime.app.conf.beat_cron_starting_deadline)
    decode, digests = runtime.codec.decode, declarations.digests
    rows = [row for row in rows if row.declaration is None or row.declaration in digests]
    slots_each = max(1, batch_size // max(1, len(rows)))
    plans = []
    for row in rows:
        one_at_a_time = row.payload_factory or len(row.payload) > LIGHT_PAYLOAD
        try:
            if row.backfill_source == "start" and row.next_slot:
                owed = Owed((row.next_slot,), None, 0, False)
            elif row.kind == "local":
                owed = owed_by(declarations.local_schedules[row.identity], row, now, runtime.app)
            else:
                row = rezoned(row, now)
                row = on_todays_calendar(row, now) if row.exclude else row
                owed = planner.owed(row, 1 if one_at_a_time else slots_each)
        except Exception as error:
            plans.append(Plan(row, None, error=f"Its timing cannot be read: {values.cause(error)}"))
            continue
        if row.payload_factory or not owed.slots:
            plans.append(Plan(row, owed))
            continue
        try:
            plans.append(Plan(row, owed, row.payload, decode(row.actor, row.payload)))
        except Exception as error:
            plans.append(Plan(row, owed, error=values.cause(error)))
    return plans
