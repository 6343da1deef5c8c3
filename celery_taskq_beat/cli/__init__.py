"""The `celery taskq` commands."""

import click

taskq = click.Group("taskq")
