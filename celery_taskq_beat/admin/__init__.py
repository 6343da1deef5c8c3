"""The admin pages, for mounting in a web application."""

from importlib.util import find_spec

from celery_taskq_beat.errors import ConfigurationError

if _missing := [name for name in ("jinja2", "starlette", "uvicorn") if not find_spec(name)]:
    raise ConfigurationError(
        f"The admin pages need {', '.join(_missing)}. "
        "Install the 'admin' extra of celery-taskq-beat."
    )

from celery_taskq_beat.admin.mounts import asgi_app, django_urls, flask_blueprint
from celery_taskq_beat.admin.roles import Operator, django_permissions

__all__ = ["Operator", "asgi_app", "django_permissions", "django_urls", "flask_blueprint"]
