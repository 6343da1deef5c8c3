"""Describes outages and refusals, without passwords or task arguments."""

import re
import traceback

from kombu import Connection
from kombu.exceptions import EncodeError

from celery_taskq_beat.errors import InternalError, TaskqError
from celery_taskq_beat.model.values import printable

_CREDENTIALS = re.compile(r"(://[^:/\s]*:)\S+@")
_QUOTABLE = ("celery.", "kombu.", "celery_taskq_beat.publisher.")
# No outage causes these, so they show a fault in code wherever they are raised.
_ALWAYS_FAULTS = (AttributeError, TypeError, NameError, AssertionError)
# Libraries raise these for a bad address or answer, so they show one only in this package.
_FAULTS_HERE = (LookupError, ValueError, ArithmeticError)


class BrokerUnavailable(TaskqError):
    """The broker, or the result backend, takes nothing now. Trying again may help."""


class PartialOutage(BrokerUnavailable):
    """Something that only some messages need is down, such as a chord's result backend."""


class RefusedByDisconnect(Exception):
    """The broker refused a message by closing the connection, with nothing else in flight."""


# Why messages were not sent now, though they may be later.
OutageOrBug = BrokerUnavailable | InternalError


def outage_of(what: str, error: Exception) -> OutageOrBug:
    """Says that `what` is unavailable, unless the error shows a fault in code."""
    cause = _CREDENTIALS.sub(r"\1**@", f"{type(error).__name__}: {error}")
    module, place = _origin_of(error)
    is_ours = module.startswith("celery_taskq_beat.")
    if isinstance(error, _ALWAYS_FAULTS) or (is_ours and isinstance(error, _FAULTS_HERE)):
        return InternalError(
            printable(
                f"An error in code, not an outage, stopped the use of {what[0].lower()}{what[1:]}: "
                f"{cause}, in {place}. "
                "Unless a broker setting has the wrong type, report it to celery-taskq-beat."
            )
        )
    return BrokerUnavailable(printable(f"{what} is unavailable ({cause})."))


def broker_outage(connection: Connection, error: Exception) -> OutageOrBug:
    if isinstance(error, OutageOrBug):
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
    module, place = _origin_of(error)
    if module.startswith(_QUOTABLE) or isinstance(error, TaskqError):
        return printable(f"{type(error).__name__}: {error}")
    return f"{type(error).__name__} in {place}."


def _origin_of(error: Exception) -> tuple[str, str]:
    """The module that raised an error, and the place in full."""
    frames = list(traceback.walk_tb(error.__traceback__))
    if not frames:
        return "", "an unknown place"
    frame, line = frames[-1]
    module = str(frame.f_globals.get("__name__"))
    return module, f"{module}.{frame.f_code.co_qualname}, line {line}"
