"""Settings for the checks in `shop/checks.py`. The variable SITE holds what varies, as JSON."""

import json
import os
import sys

from celery_taskq_beat.contrib.django import database_url

given = json.loads(os.environ["SITE"])
if given.pop("pymysql", False):
    import pymysql

    pymysql.install_as_MySQLdb()
if given.pop("psycopg2", False):
    sys.modules["psycopg"] = None  # as if it were not installed
globals().update(given)

INSTALLED_APPS = ["shop"]
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
CELERY_BROKER_URL = "memory://"
CELERY_TASKQ_URL = database_url(given["DATABASES"]["default"])
CELERY_TASKQ_AUTO_DISABLE_THRESHOLD = 7
