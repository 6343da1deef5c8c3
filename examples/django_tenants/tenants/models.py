from django.db import models


class Tenant(models.Model):
    slug = models.SlugField(unique=True)
    is_active = models.BooleanField(default=True)


class Report(models.Model):
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="reports")
    period_end = models.DateTimeField(db_index=True)
