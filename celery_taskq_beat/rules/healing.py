"""Decides what has become of a fire that was sent and that no worker has started.

Sending again what may have run is worse than not sending. So every conclusion needs evidence that
the message is gone, and that no worker without the guard, a *stranger*, can have taken it.
"""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from celery_taskq_beat.model import Call
from celery_taskq_beat.rules.starting import safely_within

# Workers report, and beats look at the broker, once a round. The other periods count rounds.
ROUND = timedelta(seconds=5)
SETTLING = 2  # until every worker has reported on a moment
SILENCE = 4  # after which a worker is taken for dead
DOUBT = 6  # for which a stranger is taken to be there still
LINGERING = 120  # for which a broker may still list a dead worker's connection

# `forgotten`: the broker has lost its data, or the write that went with the message.
# `abandoned`: a worker took it, and died or lost its connection.
# `vanished`: it has left its queue in some other way, such as a purge.
Loss = Literal["forgotten", "abandoned", "vanished"]
Copy = tuple[str, int]  # a fire's id, and the number of one of its copies
Strangers = Literal["none", "some", "unknown"]


def rounds(count: int) -> timedelta:
    return count * ROUND


class Whereabouts(NamedTuple):
    """Where a sent fire's messages went. The fields are columns."""

    route: str  # the queues' names, one a line
    receipt: str | None = None  # by which the broker can be asked whether it has lost them

    def joined(self, other: "Whereabouts") -> "Whereabouts":
        queues = {*self.route.split("\n"), *other.route.split("\n")}
        return self._replace(route="\n".join(sorted(queues)))


class Consumer(NamedTuple):
    """A guarded worker, for the life of one connection to the broker. The fields are columns."""

    id: str
    name: str
    queues: tuple[str, ...]
    started_at: datetime
    seen_at: datetime
    # Every message that it received before this has started, or is marked as held by it.
    accounted_at: datetime
    ending: Literal["left", "cut off"] | None = None

    def is_live(self, now: datetime) -> bool:
        return self.ending is None and self.seen_at > now - rounds(SILENCE)

    def is_in_trouble(self, now: datetime) -> bool:
        is_silent = self.ending is None and self.seen_at < now - rounds(SETTLING)
        return is_silent or self.ending == "cut off"


class Unstarted(NamedTuple):
    """A sent fire that no worker has started. The fields are its columns."""

    id: str
    copy: int
    seen_at: datetime
    sent_at: datetime | None
    receipt: str | None
    held_by: str | None


class Survey(NamedTuple):
    """What the broker says of some queues."""

    empty: frozenset[str]
    # RabbitMQ counts each queue's consumers.
    consumers: Mapping[str, int] | None = None
    # Redis can only count all of the app's workers, and ask them by name for their queues.
    listeners: int | None = None
    answers: Sequence[tuple[str, Collection[str]]] | None = None
    was_wiped: bool = False  # since the last survey; Redis tells that by receipts instead


class Census(NamedTuple):
    """A survey, which is judged once the workers have had time to report."""

    queues: frozenset[str]
    survey: Survey
    began_at: datetime
    ended_at: datetime


def serving(consumers: Sequence[Consumer], queues: Collection[str]) -> list[Consumer]:
    return [each for each in consumers if any(queue in each.queues for queue in queues)]


def strangers_on(queue: str, census: Census, consumers: Sequence[Consumer]) -> Strangers:
    """Whether the broker had more workers for the queue than the guarded ones account for."""
    survey = census.survey
    if survey.consumers is not None:
        found, consumers = survey.consumers[queue], serving(consumers, [queue])
    elif survey.listeners is not None:
        found = survey.listeners
    else:
        return "unknown"
    started = [each for each in consumers if each.started_at <= census.ended_at + ROUND]
    recent = [each for each in started if each.seen_at >= census.began_at - rounds(SETTLING)]
    lingering = [
        each
        for each in started
        if each in recent
        or (each.ending != "left" and each.seen_at >= census.began_at - rounds(LINGERING))
    ]
    names = {each.name for each in recent}
    unregistered = [queues for name, queues in survey.answers or () if name not in names]
    if any(queue in queues for queues in unregistered):
        return "some"
    found -= len(unregistered)
    if found > len(lingering):
        return "some"
    present = sum(each.started_at <= census.ended_at <= each.seen_at for each in started)
    return "none" if found <= present or survey.answers is not None else "unknown"


def was_watched(fire: Unstarted, watched_since: datetime, servers: Sequence[Consumer]) -> bool:
    """Whether the queue has been watched since the send, so no stranger can have gone unseen."""
    since = min([watched_since, *(each.started_at for each in servers)])
    return fire.sent_at is not None and fire.sent_at >= since


def loss_of(
    fire: Unstarted,
    *,
    is_empty: bool,
    forgotten: Collection[str],
    wiped_at: datetime,
    taken: Collection[Copy],
) -> Loss | None:
    """How a fire that no live worker holds was lost, if so. Redis lists `taken` as delivered."""
    if (fire.id, fire.copy) in taken:
        return "abandoned"
    if fire.receipt in forgotten or fire.seen_at < wiped_at:
        return "forgotten"
    return "vanished" if is_empty else None


def is_confirmed(
    loss: Loss, suspected_at: datetime, servers: Sequence[Consumer], now: datetime
) -> bool:
    """Whether each live worker would by now have started the fire or noted it, if it had it."""
    live = [each for each in servers if each.is_live(now)]
    if loss == "vanished":
        return all(each.accounted_at >= suspected_at for each in live)
    # The guard drops a needless copy, so there is no need to wait for a busy worker's full report.
    return all(each.seen_at >= suspected_at + ROUND for each in live)


def may_have_returned(
    loss: Loss, suspected_at: datetime, servers: Sequence[Consumer], now: datetime
) -> bool:
    """Whether a worker has gone since the suspicion, which may have put the message back."""
    if loss == "vanished":
        gone = [each for each in servers if not each.is_live(now)]
    else:
        gone = [each for each in servers if each.ending == "left"]
    return any(suspected_at < each.seen_at + rounds(1 if each.ending else SILENCE) for each in gone)


def were_dropped(fires: Sequence[Unstarted], servers: Sequence[Consumer], now: datetime) -> bool:
    """Whether broken connections to Redis explain all of these vanished fires.

    A worker pops a message and then lists it as delivered, so each break can lose one.
    """
    first = min(fire.seen_at for fire in fires)
    breaks = sum(
        each.seen_at + rounds(1 if each.ending else SETTLING) >= first
        for each in servers
        if each.is_in_trouble(now)
    )
    return len(fires) <= breaks


def is_late(fire: Unstarted, now: datetime, pending_timeout: timedelta) -> bool:
    """Whether it may have stopped blocking others, so that its next copy is admitted anew."""
    return fire.seen_at <= now - safely_within(pending_timeout)


def counted_from(call: Call, first_sent_at: datetime, now: datetime, *names: str) -> Call:
    """The call for a further copy, with the time since the first send taken off these options."""
    options, elapsed = dict(call.options), max(now - first_sent_at, timedelta())
    for name in names:
        given = options.get(name)
        seconds = given.total_seconds() if isinstance(given, timedelta) else given
        if seconds and isinstance(seconds, int | float):
            # Celery takes 0 for no limit.
            options[name] = max(seconds - elapsed.total_seconds(), 0.001)
    return call._replace(options=options)
