from celery import shared_task

from celery_taskq_beat import Actor, cron


@shared_task
def note(*args, **kwargs):
    pass


@shared_task(base=Actor, singleton=True)
def only_one():
    pass


@shared_task
def nightly():
    pass


cron("0 3 * * *", nightly, name="declared")
