"""A tenant and its schedule change together, or not at all."""

from django.db import connection, transaction

from celery_taskq_beat import create_schedule, get_schedule
from tenants.models import Tenant
from tenants.tasks import build_report


@transaction.atomic
def sign_up(slug: str, when: str, timezone: str) -> None:
    tenant = Tenant.objects.create(slug=slug)
    create_schedule(
        build_report,
        when,
        name=slug,
        timezone=timezone,
        static_payload={"tenant_id": tenant.pk},
        connection=connection,
    )


@transaction.atomic
def suspend(slug: str) -> None:
    Tenant.objects.filter(slug=slug).update(is_active=False)
    schedule = get_schedule(build_report, slug, connection=connection)
    schedule.disable(note="suspended", connection=connection)
