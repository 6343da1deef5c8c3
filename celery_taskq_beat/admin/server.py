"""Serves the pages by themselves."""

import socket

import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

from celery_taskq_beat.admin.mounts import serving
from celery_taskq_beat.admin.site import Site
from celery_taskq_beat.errors import ConfigurationError, quoted


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise ConfigurationError(
            f"Cannot listen on {quoted(host)}, port {port}: {error}. "
            "Choose another --host or --port."
        ) from None


def serve(site: Site, listener: socket.socket, prefix: str = "") -> None:
    pages = Starlette(routes=[Mount(prefix, serving(site))])
    config = uvicorn.Config(pages, log_level="warning", server_header=False, ws="none")
    uvicorn.Server(config).run([listener])
