"""A fire's life cycle: every change of state that the store may write.

A fire is born `unsent`, or `failed` if its slot never became a message. The members of a canvas
are born `running` or `revoked`, and then follow the same table.
"""

from enum import Enum, unique

from celery_taskq_beat.model import FireState

UNSENT, SENT = FireState.UNSENT, FireState.SENT
RUNNING, RETRYING, LOST = FireState.RUNNING, FireState.RETRYING, FireState.LOST
SUCCEEDED, FAILED = FireState.SUCCEEDED, FireState.FAILED
REVOKED, EXPIRED = FireState.REVOKED, FireState.EXPIRED

ENDED = (SUCCEEDED, FAILED, REVOKED, EXPIRED)
# A run can still report from these. It reads `lost` or `retrying` if its lease has lapsed.
_REPORTING = (RUNNING, LOST, RETRYING)


@unique
class Transition(Enum):
    """The states that a change applies to, and the state that it leaves."""

    # By beat.
    SEND = (UNSENT,), SENT
    REFUSE = (UNSENT,), FAILED  # the broker will never take it
    SUPPRESS = (UNSENT,), FireState.SUPPRESSED  # an override or a hook sent nothing
    CANCEL = (UNSENT, SENT), REVOKED  # a later slot took its place
    LOSE = (RUNNING,), LOST  # its lease has lapsed
    STALL = (RUNNING,), RETRYING  # a canvas's next task is overdue
    SEND_AGAIN = (SENT,), UNSENT  # the broker or a dead worker has lost its message
    VANISH = (SENT, RETRYING), LOST  # its message is gone, and is not to be sent again

    # By an operator, for a fire that has never started.
    RESEND = (SENT, LOST), UNSENT

    # By a worker that has a message. `rules.starting.judge` says which messages may start.
    START = tuple(FireState), RUNNING  # an ended task may have sent itself again
    QUEUE = (SENT,), SENT  # it turned up late, and waits behind another fire
    REQUEUE = (UNSENT, *_REPORTING, *ENDED), RETRYING  # the same, after an earlier start
    TURN_AWAY = tuple(FireState), REVOKED

    # By the worker that holds the claim.
    GIVE_BACK = _REPORTING, SENT  # the claim was never used
    RENEW = _REPORTING, RUNNING
    RETRY = _REPORTING, RETRYING
    SUCCEED = _REPORTING, SUCCEEDED
    FAIL = _REPORTING, FAILED
    REVOKE = _REPORTING, REVOKED
    EXPIRE = _REPORTING, EXPIRED
    DIE = _REPORTING, LOST

    def __init__(self, sources: tuple[FireState, ...], target: FireState) -> None:
        self.sources = sources
        self.target = target
