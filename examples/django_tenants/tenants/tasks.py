from datetime import timedelta

from celery import shared_task

from celery_taskq_beat import cron, current_fire
from tenants.models import Report


@shared_task
def build_report(tenant_id: int) -> None:
    # The slot, unlike the time now, is the same however late the task runs.
    Report.objects.create(tenant_id=tenant_id, period_end=current_fire().slot)


@shared_task
def delete_old_reports() -> None:
    Report.objects.filter(period_end__lt=current_fire().slot - timedelta(days=90)).delete()


cron("30 3 * * *", delete_old_reports)
