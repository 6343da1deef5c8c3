"""A Celery beat scheduler on SQL.

Every `celery` command imports this package, so the names load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from celery_taskq_beat import settings, worker

if TYPE_CHECKING:
    from celery_taskq_beat.api.actor import Actor
    from celery_taskq_beat.api.bulk import cancel_many, resend_many
    from celery_taskq_beat.api.changes import list_changes
    from celery_taskq_beat.api.fires import get_fire, list_fires, resend
    from celery_taskq_beat.api.handle import Backfill, ScheduleHandle
    from celery_taskq_beat.api.maintenance import get_limit, set_limit
    from celery_taskq_beat.api.one_offs import (
        OneOff,
        ScheduledEntry,
        cancel_scheduled,
        debounce,
        list_scheduled,
        reschedule,
        schedule_many,
        schedule_once,
    )
    from celery_taskq_beat.api.pauses import list_pauses, pause, resume
    from celery_taskq_beat.api.schedules import (
        create_schedule,
        create_schedules,
        get_schedule,
        list_schedules,
    )
    from celery_taskq_beat.api.syncing import SyncResult, sync_schedules
    from celery_taskq_beat.beat.scheduler import Scheduler
    from celery_taskq_beat.errors import (
        ConfigurationError,
        FactoryFailed,
        InternalError,
        InvalidInput,
        MaxPendingExceeded,
        NotFound,
        OverlapRefused,
        Refused,
        ScheduleExists,
        ScheduleOwnedByCode,
        SingletonCollision,
        StoreError,
        StoreNotReady,
        StoreUnavailable,
        TaskqError,
        UnknownActor,
        UnreadablePayload,
    )
    from celery_taskq_beat.model import Fire
    from celery_taskq_beat.model.changes import Change, acting_as
    from celery_taskq_beat.model.pauses import Pause
    from celery_taskq_beat.schedules.registry import cron, get_registered_crons, register_cron
    from celery_taskq_beat.schedules.spec import CronScheduleSpec
    from celery_taskq_beat.worker.current_fire import CurrentFire, current_fire

__all__ = [
    "Actor",
    "Backfill",
    "Change",
    "ConfigurationError",
    "CronScheduleSpec",
    "CurrentFire",
    "FactoryFailed",
    "Fire",
    "InternalError",
    "InvalidInput",
    "MaxPendingExceeded",
    "NotFound",
    "OneOff",
    "OverlapRefused",
    "Pause",
    "Refused",
    "ScheduleExists",
    "ScheduleHandle",
    "ScheduleOwnedByCode",
    "ScheduledEntry",
    "Scheduler",
    "SingletonCollision",
    "StoreError",
    "StoreNotReady",
    "StoreUnavailable",
    "SyncResult",
    "TaskqError",
    "UnknownActor",
    "UnreadablePayload",
    "acting_as",
    "cancel_many",
    "cancel_scheduled",
    "create_schedule",
    "create_schedules",
    "cron",
    "current_fire",
    "debounce",
    "get_fire",
    "get_limit",
    "get_registered_crons",
    "get_schedule",
    "list_changes",
    "list_fires",
    "list_pauses",
    "list_scheduled",
    "list_schedules",
    "pause",
    "register_cron",
    "reschedule",
    "resend",
    "resend_many",
    "resume",
    "schedule_many",
    "schedule_once",
    "set_limit",
    "sync_schedules",
]

# The module of each public name. `__all__` is spelled out above for type checkers.
_MODULE_OF = {
    "Actor": "api.actor",
    "list_changes": "api.changes",
    "get_fire": "api.fires",
    "list_fires": "api.fires",
    "resend": "api.fires",
    "cancel_many": "api.bulk",
    "resend_many": "api.bulk",
    "list_pauses": "api.pauses",
    "pause": "api.pauses",
    "resume": "api.pauses",
    "reschedule": "api.one_offs",
    "Pause": "model.pauses",
    "Backfill": "api.handle",
    "ScheduleHandle": "api.handle",
    "get_limit": "api.maintenance",
    "set_limit": "api.maintenance",
    "OneOff": "api.one_offs",
    "ScheduledEntry": "api.one_offs",
    "cancel_scheduled": "api.one_offs",
    "debounce": "api.one_offs",
    "list_scheduled": "api.one_offs",
    "schedule_many": "api.one_offs",
    "schedule_once": "api.one_offs",
    "create_schedule": "api.schedules",
    "create_schedules": "api.schedules",
    "get_schedule": "api.schedules",
    "list_schedules": "api.schedules",
    "SyncResult": "api.syncing",
    "sync_schedules": "api.syncing",
    "Scheduler": "beat.scheduler",
    "ConfigurationError": "errors",
    "FactoryFailed": "errors",
    "InternalError": "errors",
    "InvalidInput": "errors",
    "MaxPendingExceeded": "errors",
    "NotFound": "errors",
    "OverlapRefused": "errors",
    "Refused": "errors",
    "ScheduleExists": "errors",
    "ScheduleOwnedByCode": "errors",
    "SingletonCollision": "errors",
    "StoreError": "errors",
    "StoreNotReady": "errors",
    "StoreUnavailable": "errors",
    "TaskqError": "errors",
    "UnknownActor": "errors",
    "UnreadablePayload": "errors",
    "Fire": "model",
    "Change": "model.changes",
    "acting_as": "model.changes",
    "cron": "schedules.registry",
    "get_registered_crons": "schedules.registry",
    "register_cron": "schedules.registry",
    "CronScheduleSpec": "schedules.spec",
    "CurrentFire": "worker.current_fire",
    "current_fire": "worker.current_fire",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        return value

    def __dir__():
        return __all__


worker.install()
settings.hide_secrets_from_reports()
