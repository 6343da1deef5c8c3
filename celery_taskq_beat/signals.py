"""Celery signals for the log events.

The sender is the actor's name. Receivers get `event`, `actor`, `name`, `schedule_id`, `slot`,
`worker_id` and the event's own fields as keyword arguments, after the commit.
"""

from celery.utils.dispatch import Signal

cron_fired = Signal(name="cron_fired")
cron_fire_failed = Signal(name="cron_fire_failed")
cron_fire_suppressed = Signal(name="cron_fire_suppressed")
cron_schedule_auto_disabled = Signal(name="cron_schedule_auto_disabled")
cron_schedule_auto_disable_reverted = Signal(name="cron_schedule_auto_disable_reverted")
cron_missed_slots_skipped = Signal(name="cron_missed_slots_skipped")
cron_fire_budget_deferred = Signal(name="cron_fire_budget_deferred")
cron_overlap_suppressed = Signal(name="cron_overlap_suppressed")
singleton_collision = Signal(name="singleton_collision")
max_pending_exceeded = Signal(name="max_pending_exceeded")
run_failed = Signal(name="run_failed")
run_lost = Signal(name="run_lost")
success_overdue = Signal(name="success_overdue")
