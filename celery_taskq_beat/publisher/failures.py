"""Words outages and refusals without passwords or task arguments."""

import re
import traceback

from kombu import Connection
from kombu.exceptions import EncodeError

from celery_taskq_beat.errors import TaskqError
from celery_taskq_beat.values import printable

_CREDENTIALS = re.compile(r"(://[^:/\s]*:)\S+@")
_QUOTABLE = ("celery.", "kombu.", "celery_taskq_beat.publisher.")


class BrokerUnavailable(TaskqError):
    """The broker, or the result backend, takes nothing now. Trying again may help."""


class HeldUp(BrokerUnavailable):
    """Something that only some messages need is down, such as a chord's result backend."""


class HungUp(Exception):
    """The broker refused a message by closing the connection, with nothing else in flight."""


def outage_of(what: str, error: Exception) -> BrokerUnavailable:
    cause = _CREDENTIALS.sub(r"\1**@", f"{type(error).__name__}: {error}")
    return BrokerUnavailable(printable(f"{what} is unavailable ({cause})."))


def broker_outage(connection: Connection, error: Exception) -> BrokerUnavailable:
    if isinstance(error, BrokerUnavailable):
        return error
    try:
        address = connection.as_uri().partition("?")[0]
    except Exception:  # its transport cannot be loaded, which `error` says
        return outage_of("The broker", error)
    return outage_of(f"The broker at {address}", error)


def malformed(error: Exception) -> str:
    return f"The broker's format cannot carry a header or an option ({type(error).__name__})."


def reason_of(error: Exception) -> str:
    """Only Celery's and kombu's own texts are quoted: any other may hold an argument."""
    if isinstance(error, EncodeError):
        return "EncodeError: the task's serializer cannot carry its arguments or options."
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    module = str(frame.f_globals.get("__name__"))
    if module.startswith(_QUOTABLE) or isinstance(error, TaskqError):
        return printable(f"{type(error).__name__}: {error}")
    return f"{type(error).__name__} in {module}.{frame.f_code.co_qualname}, line {line}."
