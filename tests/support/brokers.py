"""A corner of a broker that no other test sees.

app.conf.update(broker.settings)         # its URL, default queue and, on Redis, key prefix
task.apply_async(queue=broker.queue("urgent"))
[message] = broker.drain("urgent")       # .headers, .properties, .body, .payload, .delivery_info
"""

import secrets
from contextlib import contextmanager, suppress

import redis
from kombu import Connection

BROKERS = ("redis", "rabbitmq")


def ping(url):
    with Connection(url, connect_timeout=5) as connection:
        connection.ensure_connection(max_retries=0)


class ScratchBroker:
    """Queues are addressed by a short name, and `queue(name)` gives the one that Celery needs."""

    def __init__(self, url, *, prefix_keys=True):
        self.url = url
        self.kind = "redis" if url.startswith("redis") else "rabbitmq"
        self.prefix = f"taskq-test-{secrets.token_hex(6)}"
        self._queues = set()
        is_prefixed = prefix_keys and self.kind == "redis"
        self._options = {"global_keyprefix": f"{self.prefix}:"} if is_prefixed else {}

    @property
    def settings(self):
        return {
            "broker_url": self.url,
            "broker_transport_options": dict(self._options),
            "task_default_queue": self.queue(),
            "control_exchange": self.prefix,
            "event_exchange": f"{self.prefix}.events",
        }

    def queue(self, name="default"):
        self._queues.add(f"{self.prefix}.{name}")
        return f"{self.prefix}.{name}"

    def size(self, name="default"):
        """How many messages wait. Those that a worker holds do not count."""
        with self._channel() as channel, suppress(*channel.connection.channel_errors):
            # On Redis, kombu's passive check overlooks the key prefix.
            return channel.queue_declare(self.queue(name), self.kind != "redis").message_count
        return 0

    @contextmanager
    def gauge(self, name="default"):
        """Declares the queue, and gives a `size()` that keeps its connection, for polling."""
        with self._channel() as channel:
            queue = self.queue(name)
            yield lambda: channel.queue_declare(queue, durable=True, auto_delete=False)[1]

    def drain(self, name="default"):
        """Removes and returns the waiting messages, as kombu's `Message`, oldest first."""
        messages = []
        with self._channel() as channel, suppress(*channel.connection.channel_errors):
            while (raw := channel.basic_get(self.queue(name), no_ack=True)) is not None:
                messages.append(channel.message_to_python(raw))
        return messages

    def purge(self, name="default"):
        with self._channel() as channel:
            channel.queue_purge(self.queue(name))

    def close(self):
        if self.kind == "redis":
            with redis.Redis.from_url(self.url) as client:
                if keys := list(client.scan_iter(f"*{self.prefix}*", count=10_000)):
                    client.delete(*keys)
            return
        with self._channel() as channel:
            for queue in self._queues:
                channel.queue_delete(queue)
            for name in (
                *self._queues,
                f"{self.prefix}.pidbox",
                f"reply.{self.prefix}.pidbox",
                f"{self.prefix}.events",
            ):
                channel.exchange_delete(name)

    @contextmanager
    def _channel(self):
        with Connection(self.url, transport_options=self._options) as connection:
            yield connection.default_channel
