"""The beat process: a Celery adapter around the tick."""
