"""Gives Django a permission for each role of the admin pages, if this app is installed."""

from typing import Any

from django.apps import AppConfig, apps
from django.db import router
from django.db.models.signals import post_migrate

_PERMISSIONS = {
    "taskq_viewer": "Can view taskq's pages",
    "taskq_operator": "Can operate taskq: run, skip, disable, pause, cancel and resend",
    "taskq_editor": "Can edit taskq's schedules",
}


class TaskqConfig(AppConfig):
    name = "celery_taskq_beat.contrib.django"
    label = "taskq"

    def ready(self) -> None:
        post_migrate.connect(_create_permissions, sender=apps.get_app_config("auth"))


def _create_permissions(using: str, apps: Any = apps, **_signal: object) -> None:
    """A permission needs a model, and Django has none of ours, so they go under its own."""
    try:
        permission = apps.get_model("auth", "Permission")
        content_types = apps.get_model("contenttypes", "ContentType").objects.db_manager(using)
    except LookupError:  # Those apps have not been migrated.
        return
    if router.allow_migrate_model(using, permission):
        model = content_types.get_for_model(permission)
        for codename, name in _PERMISSIONS.items():
            permission.objects.using(using).get_or_create(
                content_type=model, codename=codename, defaults={"name": name}
            )
