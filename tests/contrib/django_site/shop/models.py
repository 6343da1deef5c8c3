from django.db import models

from celery_taskq_beat.runtime import Runtime

Runtime.of()  # Made for the real database, before the test runner changes the name.


class Order(models.Model):
    placed_at = models.DateTimeField(auto_now_add=True)
