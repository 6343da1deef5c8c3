"""Where messages wait: unacknowledged and unchanged, with no place in the pool or the prefetch."""

import logging
import time
from typing import TYPE_CHECKING, Any

from amqp import Message
from celery.worker import state

from celery_taskq_beat.model.values import printable
from celery_taskq_beat.worker.keeper import Keeper

if TYPE_CHECKING:
    from celery_taskq_beat.worker.celery_hooks.request import FireRequest

logger = logging.getLogger(__name__)

# On a message that was put back: it first came through a named exchange.
ROUTED = "taskq_routed"
_TICK_SECONDS = 0.2
_ASKING_SECONDS = 0.05
LONGEST_HOLD_SECONDS = 600  # RabbitMQ closes a channel that holds a message for 30 minutes.


class WaitingRoom:
    def __init__(self, consumer: Any, keeper: Keeper) -> None:
        # Ended at these times. Their late acknowledgements wait until the outcome is stored.
        self.unanswered: dict[FireRequest, float] = {}
        self._consumer = consumer
        self._keeper = keeper
        self._due: dict[FireRequest, float] = {}  # when each is to ask the store again
        self._since: dict[FireRequest, float] = {}  # each adds one to the prefetch count
        self._extra_prefetch = 0
        self._last_due_at = 0.0
        self._needs_credit = False
        self._timer: Any = None

    def start(self) -> None:
        self._timer = self._consumer.timer.call_repeatedly(_TICK_SECONDS, self._tick)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._due, self._since, self._extra_prefetch = {}, {}, 0

    def enter(self, request: "FireRequest", seconds: float) -> None:
        due_at = time.monotonic() + seconds
        if not request.waits_for_store:  # However many wait, their asking leaves time for others.
            due_at = self._last_due_at = max(due_at, self._last_due_at + _ASKING_SECONDS)
        self._due[request] = due_at
        self._make_room(request)

    def leave(self, request: "FireRequest") -> None:
        self._since.pop(request, None)

    def send_replies(self) -> None:
        """Acknowledges runs whose outcome is not stored. To read `lost` beats running twice."""
        for request in tuple(self.unanswered):
            request.send_replies()

    def _tick(self) -> None:
        now, is_down = time.monotonic(), self._keeper.is_down
        for request, since in tuple(self.unanswered.items()):
            if now - since > LONGEST_HOLD_SECONDS:
                request.send_replies()
            elif now - since > _TICK_SECONDS:
                self._make_room(request)
        self._fit_prefetch()
        can_put_back = self._due and _is_amqp(self._consumer)
        for request, due_at in tuple(self._due.items()):
            if due_at <= now and not is_down and self._offer(request):
                continue
            if can_put_back and now - self._since.get(request, now) > LONGEST_HOLD_SECONDS:
                can_put_back = self._put_back(request) and time.monotonic() < now + _TICK_SECONDS

    def _offer(self, request: "FireRequest") -> bool:
        """What has piled up in an outage passes its task's rate limit again, a few at a time."""
        consumer = self._consumer
        is_limited = request.waits_for_store and not consumer.disable_rate_limits
        bucket = consumer.task_buckets[request.type] if is_limited else None
        if bucket and len(bucket.contents) > consumer.initial_prefetch_count + bucket.fill_rate:
            return False
        self._due.pop(request, None)
        if bucket:
            consumer._limit_task(request, bucket, 1)
        else:
            state.task_reserved(request)
            consumer.on_task_request(request)
        return True

    def _make_room(self, request: "FireRequest") -> None:
        if request in self._since:
            return
        self._since[request] = time.monotonic()
        if not has_fixed_prefetch(self._consumer):
            self._fit_prefetch()
        elif not self._needs_credit:
            self._needs_credit = True
            self._consumer.call_soon(self._consume_anew)

    def _fit_prefetch(self) -> None:
        change = len(self._since) - self._extra_prefetch
        if change and not has_fixed_prefetch(self._consumer):
            qos = self._consumer.qos
            self._extra_prefetch += change
            (qos.increment_eventually if change > 0 else qos.decrement_eventually)(abs(change))

    def _consume_anew(self) -> None:
        """What a cancelled consumer holds stays ours, and does not count against the next one."""
        self._needs_credit = False
        if self._since:
            self._consumer.task_consumer.cancel()
            self._consumer.task_consumer.consume()

    def _put_back(self, request: "FireRequest") -> bool:
        """Straight into its queue. Only the broker's confirmation frees the message in hand."""
        message, app = request.message, self._consumer.app
        headers = {name: value for name, value in message.headers.items() if name != "compression"}
        headers |= {ROUTED: True} if request.delivery_info["exchange"] else {}
        try:
            with app.connection_for_read(transport_options={"confirm_publish": True}) as broker:
                channel = broker.channel()
                properties = message.properties | {"application_headers": headers}
                copy = Message(message.body, **properties)
                channel.basic_publish(copy, "", request.queue, timeout=5, confirm_timeout=5)
        except Exception as error:
            task = printable(request.humaninfo())
            logger.warning("Task %s could not be put back: %s", task, type(error).__name__)
            self._since[request] = time.monotonic() - LONGEST_HOLD_SECONDS * 0.9
            return False
        del self._due[request]
        request.acknowledge()
        return True


def has_fixed_prefetch(consumer: Any) -> bool:
    """With quorum queues, a consumer keeps the prefetch count that it began with."""
    queues = consumer.app.amqp.queues.values()
    kinds = ((each.queue_arguments or {}).get("x-queue-type") for each in queues)
    is_per_consumer = getattr(consumer, "qos_global", None) is False or "quorum" in kinds
    return is_per_consumer and _is_amqp(consumer)


def _is_amqp(consumer: Any) -> bool:
    return bool(consumer.conninfo.transport.driver_type == "amqp")
