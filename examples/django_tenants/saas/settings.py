import os
from pathlib import Path

from celery_taskq_beat.contrib.django import database_url

BASE_DIR = Path(__file__).resolve().parent.parent

INSTALLED_APPS = ["tenants"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TIME_ZONE = "UTC"
USE_TZ = True

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": BASE_DIR / "db.sqlite3",
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    },
}

CELERY_BROKER_URL = os.environ.get("BROKER_URL", "redis://localhost:6379/0")
CELERY_BEAT_SCHEDULER = "celery_taskq_beat.Scheduler"
CELERY_TASKQ_URL = database_url(DATABASES["default"])
