from django.core.management.base import BaseCommand, CommandError
from django.db import IntegrityError
from tenants import accounts
from tenants.models import Report

from celery_taskq_beat import TaskqError


class Command(BaseCommand):
    help = "Signs up a tenant, suspends it, or lists its reports."

    def add_arguments(self, parser):
        parser.add_argument("action", choices=["add", "suspend", "reports"])
        parser.add_argument("slug")
        parser.add_argument("--when", default="0 9 * * *", help="a cron expression")
        parser.add_argument("--timezone", default="UTC")

    def handle(self, action, slug, when, timezone, **options):
        try:
            if action == "add":
                accounts.sign_up(slug, when, timezone)
            elif action == "suspend":
                accounts.suspend(slug)
            else:
                for report in Report.objects.filter(tenant__slug=slug).order_by("period_end"):
                    self.stdout.write(report.period_end.isoformat())
        except (TaskqError, IntegrityError) as error:
            raise CommandError(error) from None
