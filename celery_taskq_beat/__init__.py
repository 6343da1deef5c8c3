"""A Celery beat scheduler on SQL."""
