from django.db import connection
from django.test import TestCase

from celery_taskq_beat import InvalidInput, get_schedule
from tenants import accounts
from tenants.models import Tenant
from tenants.tasks import build_report


class AccountTests(TestCase):
    def test_suspending_a_tenant_disables_its_schedule(self):
        accounts.sign_up("acme", "0 9 * * *", "Europe/Paris")
        accounts.suspend("acme")
        self.assertEqual(
            get_schedule(build_report, "acme", connection=connection).state, "disabled"
        )

    def test_a_bad_schedule_leaves_no_tenant(self):
        with self.assertRaises(InvalidInput):
            accounts.sign_up("acme", "0 25 * * *", "UTC")
        self.assertFalse(Tenant.objects.exists())
