import json
import os

from celery_taskq_beat.contrib.django import database_url

SECRET_KEY = "test"
USE_TZ = True
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
DATABASES = {"default": json.loads(os.environ["DATABASE"])}
DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
TENANT_APPS = ["django.contrib.contenttypes"]
INSTALLED_APPS = SHARED_APPS = [
    "django_tenants",
    "customers",
    "django_celery_results",
    *TENANT_APPS,
]
TENANT_MODEL, TENANT_DOMAIN_MODEL = "customers.Customer", "customers.Domain"

CELERY_TASKQ_URL = database_url(DATABASES["default"])
CELERY_RESULT_BACKEND = "django-db"
CELERY_RESULT_EXTENDED = True
