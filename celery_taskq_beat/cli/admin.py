"""`celery taskq admin`."""

import logging
import os
import secrets
import sys
from contextlib import suppress

import click

from celery_taskq_beat.cli.output import say, warn
from celery_taskq_beat.cli.support import current_app
from celery_taskq_beat.errors import ConfigurationError, InvalidInput, quoted

TOKEN_VARIABLE = "TASKQ_ADMIN_TOKEN"


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8765, show_default=True, help="0 picks one."
)
@click.option("--actions", is_flag=True, help="Allow enable, disable, skip, run, cancel, resend.")
@click.option("--show-arguments", is_flag=True, help="Show tasks' arguments.")
@click.option(
    "--allowed-host",
    "allowed_hosts",
    multiple=True,
    metavar="NAME",
    help="A host name under which browsers reach the pages. May be repeated.",
)
def admin(
    host: str, port: int, actions: bool, show_arguments: bool, allowed_hosts: tuple[str, ...]
) -> None:
    """Serve the admin pages.

    They are read-only, and for this machine alone. Anything more needs a token to sign in with:
    the variable TASKQ_ADMIN_TOKEN or, in a terminal, one that is made up and shown.
    """
    from celery_taskq_beat.admin import access, server
    from celery_taskq_beat.admin.site import Site, logger

    host = host.strip().strip("[]")
    is_local = access.is_loopback(host)
    names = {access.host_name(name.strip().rpartition("://")[2]) for name in allowed_hosts}
    if any(not name or "*" in name for name in names):
        raise InvalidInput(
            f"--allowed-host {quoted(' '.join(allowed_hosts))} is not a host name. "
            "Give each in full, such as ops.example.com."
        )
    token, made_up = os.environ.get(TOKEN_VARIABLE) or None, None
    if token is None and (actions or names or not is_local):
        if not sys.stdout.isatty():  # What is printed would stay in a log.
            raise ConfigurationError(
                "--actions, --allowed-host and an address other than loopback need a token. "
                f"Set {TOKEN_VARIABLE} to at least {access.MIN_TOKEN_LENGTH} random characters."
            )
        token = made_up = secrets.token_urlsafe(24)
    site = Site(
        current_app(with_tasks=True),
        token=token,
        actions=actions,
        show_arguments=show_arguments,
        hosts=names if is_local else names | {host.lower()},
    )
    if not logger.hasHandlers():
        logger.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger.setLevel(logging.INFO)
    with server.listen(host, port) as listener, suppress(KeyboardInterrupt):
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        say(f"Admin pages at http://{address}/ ({'with actions' if actions else 'read-only'}).")
        if made_up:
            say(f"Sign in with this token: {made_up}")
        if not is_local:
            warn("This is plain HTTP. Outside a trusted network, put a TLS proxy in front.")
        server.serve(site, listener)
