"""A producer that keeps what Celery publishes, for a broker to carry later."""

from dataclasses import dataclass
from typing import Any

from celery import Celery
from kombu import Producer, Queue

from celery_taskq_beat.rules.healing import Whereabouts


@dataclass(slots=True, eq=False)
class Parcel:
    """One broker message. A fire makes several if it is a canvas, or sends an event."""

    message: Any  # in the transport's own form
    exchange: str
    routing_key: str
    immediate: bool
    declare: list[Any]
    is_task: bool
    eta: str | None = None
    is_confirmed: bool = False
    refusal: str | None = None
    whereabouts: Whereabouts | None = None  # if the broker's kind lets beat follow it

    @property
    def needs_queue(self) -> bool:
        """Broadcasts and events may find no listener. Any other message would be lost."""
        return any(isinstance(entity, Queue) for entity in self.declare)


class Recorder(Producer):
    parcels: list[Parcel]
    publishes: list[tuple[Any, dict[str, Any]]] | None = None  # if set, each call of `publish`

    def publish(self, body: Any, *args: Any, **options: Any) -> None:
        options["retry"] = False
        super().publish(body, *args, **options)
        if self.publishes is not None:
            self.publishes.append((body, options))
        if isinstance(body, dict):  # task protocol 1
            self.parcels[-1].eta = body.get("eta")

    def _publish(
        self,
        body: Any,
        priority: int | None,
        content_type: str,
        content_encoding: str,
        headers: dict[str, Any],
        properties: dict[str, Any],
        routing_key: str,
        mandatory: bool,
        immediate: bool,
        exchange: str,
        declare: list[Any],
        *timeouts_and_retries: Any,
    ) -> None:
        if isinstance(properties.get("reply_to"), Queue):
            properties["reply_to"] = properties["reply_to"].name
        message = self._channel.prepare_message(
            body, priority, content_type, content_encoding, headers, properties
        )
        is_task = "correlation_id" in properties
        self.parcels.append(
            Parcel(message, exchange, routing_key, immediate, declare, is_task, headers.get("eta"))
        )


def recorder_for(app: Celery, channel: Any) -> Recorder:
    """A recorder that keeps what the app's own producer class adds."""
    own = app.amqp.Producer
    kind = Recorder if own is Producer else type("Recorder", (own, Recorder), {})
    recorder: Recorder = kind(channel, auto_declare=False)
    return recorder
