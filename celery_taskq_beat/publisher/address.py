"""Names the broker that an app sends to, so that beats can compare theirs."""

import re
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from celery import Celery

_SAME_PROTOCOL = {"pyamqp": "amqp", "librabbitmq": "amqp", "amqps": "amqp", "rediss": "redis"}
_PORTS = {"amqp": 5672, "amqps": 5671, "redis": 6379, "sentinel": 26379}
_LOOPBACK = ("", "127.0.0.1", "::1")
# Transport options that send to other queues at the same address.
_PARTITIONS = ("global_keyprefix", "master_name", "queue_name_prefix", "region")


def broker_address(app: Celery) -> str:
    """It has no user, password or query. The usual spellings of one address give the same text."""
    given = app.conf.broker_write_url or "amqp://"
    urls = re.split(r";(?=\s*[\w+]+://)", given) if isinstance(given, str) else given
    options = app.conf.broker_transport_options or {}
    partitions = [f"{name}={options[name]}" for name in _PARTITIONS if options.get(name)]
    return " ".join([";".join(sorted({_address(url.strip()) for url in urls})), *partitions])


def _address(url: str) -> str:
    scheme, _, rest = url.partition("://") if "://" in url else ("amqp", "", url)
    protocol = _SAME_PROTOCOL.get(scheme.lower(), scheme.lower())
    # A password may hold an unescaped `/`, `?` or `@`, which would mislead a URL parser.
    before, _, place = rest.rpartition("@")
    if not re.search(r"[?&]\w+=", before):  # Else the `@` was in the query.
        with suppress(ValueError):
            parts = urlsplit(f"//{place}")
            host = "localhost" if (parts.hostname or "") in _LOOPBACK else parts.hostname
            port = parts.port or _PORTS.get(scheme, _PORTS.get(protocol))
            path = unquote(parts.path).strip("/") or ("0" if protocol == "redis" else "")
            return f"{protocol}://{host}{f':{port}' if port else ''}/{path}"
    return f"{protocol}://"
