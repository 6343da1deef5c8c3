"""The workers' part. Every `celery` command imports this module, so it stays light."""

from typing import Any


def install() -> None:
    """Has each worker that starts in this process guard and record fires."""
    from celery.signals import worker_init

    worker_init.connect(_on_worker_init, weak=False, dispatch_uid=__name__)


def _on_worker_init(sender: Any, **_: object) -> None:
    from celery_taskq_beat.worker.celery_hooks.startup import set_up

    set_up(sender)
