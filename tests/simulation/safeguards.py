"""Ways to break the product, one safeguard each, with the promises that then fail."""

from datetime import timedelta
from unittest.mock import ANY

from celery_taskq_beat.beat import claims
from celery_taskq_beat.model import FireState
from celery_taskq_beat.rules import healing, starting
from celery_taskq_beat.rules.life_cycle import Transition
from celery_taskq_beat.store import blocking, due, fires, keys, one_offs, unstarted
from tests.simulation.steps import (
    Edit,
    Fault,
    Finish,
    Forget,
    Once,
    Purge,
    Schedule,
    Start,
    Tick,
    Unguarded,
    Wait,
    Work,
)

BREAKS = {}
_SENT = [Tick(0), Once("a", "plain", 0), Tick(0)]
_A_SLOT = [Wait(60), Tick(0)]
_START_ALL = Work(0, finishes=False)
_ROUNDS = [Wait(6), Tick(0)] * 7


def breaks(*promises, story=None, overlap="allow"):
    """A `story` that exposes it spares a long search."""

    def register(break_it):
        BREAKS[break_it.__name__] = break_it, promises, Schedule("plain", overlap), story
        return break_it

    return register


def _ignore_versions(patch, module):
    lock = module.lock
    patch.setattr(module, "lock", lambda *given: dict.fromkeys(lock(*given), ANY))


@breaks("twice", "change undone")
def version_of_schedules(patch):
    _ignore_versions(patch, due)


@breaks(
    "lost",
    "ran though withdrawn",
    story=[Tick(0), Once("a", "plain", 0), Tick(0, Fault("begin", 0, (Once("a", "plain", 10),)))],
)
def version_of_one_offs(patch):
    _ignore_versions(patch, one_offs)


@breaks("lost")
def outbox_takeover(patch):
    patch.setattr(fires, "take_over", lambda *_, **__: [])


@breaks("twice", "wrong history", "never ended", "lost")
def settling_only_unsent(patch):
    patch.setattr(Transition.SEND, "sources", tuple(FireState))


@breaks("twice")
def first_copy_wins(patch):
    among = starting._among_deliveries
    patch.setattr(
        starting,
        "_among_deliveries",
        lambda attempt, run, now: among(attempt, run._replace(winning_copy=None), now),
    )


@breaks(
    "twice",
    story=[*_SENT, Start(0, 0, stays_in_broker=True), Finish(0, 0, "succeeded"), Start(1, 0)],
)
def dropping_redeliveries(patch):
    among = starting._among_deliveries
    patch.setattr(
        starting,
        "_among_deliveries",
        lambda *case: verdict if (verdict := among(*case)) == starting.DUPLICATE else None,
    )


@breaks(
    "key used twice",
    story=[Tick(0), Once("a", "plain", 0, "x"), Once("b", "plain", 0, "x"), Tick(0)],
)
def idempotency_key(patch):
    patch.setattr(keys, "take", lambda *_: {})


@breaks("overlap", story=[Tick(0), *_A_SLOT, _START_ALL, *_A_SLOT, _START_ALL], overlap="skip")
def overlap_count(patch):
    patch.setattr(blocking, "of_schedules", lambda *_: {})


@breaks("overlap")
def singleton_count(patch):
    patch.setattr(blocking, "of_actors", lambda *_: [])


@breaks(
    "overlap",
    story=[Tick(0), *_A_SLOT, Wait(310), Tick(0), Start(0, -1), _START_ALL],
    overlap="skip",
)
def admitting_late_fires_anew(patch):
    patch.setattr(blocking, "has_started", lambda *_: False)


@breaks("early", story=[Tick(0), Once("a", "plain", 0.000001), Tick(0)])
def due_check(patch):
    look = due.look

    def ahead(link):
        seen = look(link)
        return seen._replace(now=seen.now + timedelta.resolution, due=seen.due | {"once"})

    patch.setattr(due, "look", ahead)


@breaks(
    "change undone",
    story=[Tick(0), Edit(0, "backfill"), Tick(0, Fault("begin", 0, (Edit(0, "arguments"),)))],
)
def schedule_of_a_backfill(patch):
    patch.setattr(claims, "_is_current", lambda *_: True)


@breaks("lost", story=[*_SENT, Forget()])
def sending_again(patch):
    patch.setattr(unstarted, "send_again", lambda *_, **__: 0)


@breaks(
    "sent again though it ran",
    "lost though it ran",
    story=[*_SENT, Unguarded(0), Forget(), *_ROUNDS],
)
def census_of_workers(patch):
    patch.setattr(healing, "strangers_on", lambda *_: "none")


@breaks("sent again though purged", story=[*_SENT, Purge(), *_ROUNDS])
def telling_a_purge_from_a_loss(patch):
    patch.setattr(healing, "were_dropped", lambda *_: True)
