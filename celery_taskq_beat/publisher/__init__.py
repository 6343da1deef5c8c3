"""Sends fires to the broker, in confirmed batches.

Each message is first composed by Celery, with no broker I/O, and then carried by a `Broker`. So
where an error arises tells a message's own fault from an outage.
"""

from celery_taskq_beat.publisher.batch import Published, Publisher
from celery_taskq_beat.publisher.failures import BrokerUnavailable, HeldUp

__all__ = ["BrokerUnavailable", "HeldUp", "Published", "Publisher"]
