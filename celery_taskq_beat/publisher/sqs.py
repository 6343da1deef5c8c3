"""Sends messages to Amazon SQS, and knows which of its errors concern one queue or message."""

from typing import Any

from celery_taskq_beat.publisher.broker import Broker
from celery_taskq_beat.publisher.failures import reason_of

# By name, since importing kombu's SQS transport needs boto3.
_NOT_PREDEFINED = ("UndefinedQueueException", "UndefinedExchangeException")
# Any other code, as for throttling or expired credentials, may pass.
_REFUSALS = {
    "AccessDenied": "these credentials may not use the queue",
    "AccessDeniedException": "these credentials may not use the queue",
    "AWS.SimpleQueueService.NonExistentQueue": "the queue does not exist",
    "QueueDoesNotExist": "the queue does not exist",
    "QueueAlreadyExists": "the queue exists with other attributes",
    "InvalidAttributeName": "an attribute of the queue is unknown",
    "InvalidAttributeValue": "an attribute of the queue has a bad value",
    "InvalidParameterValue": "the queue's name, the message's size or an option is not valid",
}


class SqsBroker(Broker):
    def _refusal_of(self, error: Exception) -> str | None:
        if type(error).__name__ in _NOT_PREDEFINED:
            return reason_of(error)
        response: Any = getattr(error, "response", None) or {}
        code = response.get("Error", {}).get("Code")
        return f"SQS refused it: {_REFUSALS[code]} ({code})." if code in _REFUSALS else None
