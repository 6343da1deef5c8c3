"""Sends fires to the broker, in confirmed batches.

`outbox` is the way in: it calls `batch.Publisher`, and records the result in the store. A fire is
sent in two steps, so that the step in which an error arises tells a bad message from an outage:

1. Celery composes its messages, with no broker I/O: `composer`, `fast_composer` and `recorder`.
   `overrides`, `first_sends` and `task_locks` deal with users' code that runs in this step.
2. A `Broker` sends them: `connection`, `broker`, `redis`, `rabbitmq` and `sqs`.

`survey` asks the broker later whether it still has them.
"""

from celery_taskq_beat.publisher.batch import Published, Publisher
from celery_taskq_beat.publisher.failures import BrokerUnavailable, PartialOutage

__all__ = ["BrokerUnavailable", "PartialOutage", "Published", "Publisher"]
