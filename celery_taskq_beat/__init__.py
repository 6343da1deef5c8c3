"""A Celery beat scheduler on SQL.

Every `celery` command imports this package, so the names load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from celery_taskq_beat import settings, worker

if TYPE_CHECKING:
    from celery_taskq_beat.api.actor import Actor
    from celery_taskq_beat.api.fires import get_fire, list_fires, resend
    from celery_taskq_beat.api.handle import Backfill, ScheduleHandle
    from celery_taskq_beat.api.maintenance import get_limit, set_limit
    from celery_taskq_beat.api.one_offs import (
        OneOff,
        ScheduledEntry,
        cancel_scheduled,
        list_scheduled,
        schedule_many,
        schedule_once,
    )
    from celery_taskq_beat.api.schedules import (
        create_schedule,
        create_schedules,
        get_schedule,
        list_schedules,
    )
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
    from celery_taskq_beat.schedules.registry import cron, get_registered_crons, register_cron
    from celery_taskq_beat.schedules.spec import CronScheduleSpec
    from celery_taskq_beat.worker.current_fire import CurrentFire, current_fire

__all__ = [
    "Actor",
    "Backfill",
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
    "TaskqError",
    "UnknownActor",
    "UnreadablePayload",
    "cancel_scheduled",
    "create_schedule",
    "create_schedules",
    "cron",
    "current_fire",
    "get_fire",
    "get_limit",
    "get_registered_crons",
    "get_schedule",
    "list_fires",
    "list_scheduled",
    "list_schedules",
    "register_cron",
    "resend",
    "schedule_many",
    "schedule_once",
    "set_limit",
]

_MODULES = (
    "errors",
    "model",
    "worker.current_fire",
    "api.actor",
    "schedules.spec",
    "schedules.registry",
    "api.one_offs",
    "api.fires",
    "api.handle",
    "api.schedules",
    "api.maintenance",
    "beat.scheduler",
)  # lightest first

if not TYPE_CHECKING:

    def __getattr__(name):
        for module in _MODULES if name in __all__ else ():
            if value := getattr(import_module(f"{__name__}.{module}"), name, None):
                globals()[name] = value
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__


worker.install()
settings.hide_secrets_from_reports()
