"""All that leans on the internals of Celery's worker."""
