"""What users were told and what ran, and the promises that tie the two together.

It knows nothing of how the product keeps them. Every call carries a token of its own as its
argument, and a schedule gets a new one at each change of arguments.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
NEVER = datetime.max.replace(tzinfo=UTC)


class Broken(AssertionError):
    """A promise was not kept."""


class Message(NamedTuple):
    fire: object
    copy: int
    token: int
    headers: dict
    retries: int = 0


@dataclass(eq=False)
class Run:
    message: Message
    attempt: object
    renewed_at: datetime
    ending: str | None = None  # `None` while its body runs
    # Its worker died, or was silent for a whole lease, before it had recorded the end.
    is_cut_off: bool = False


@dataclass
class Call:
    """A one-off or an on-demand call."""

    due: datetime | None
    idempotency_key: str | None = None
    must_run: bool | None = None  # `None` if the caller got an error, and so does not know


@dataclass
class Era:
    """A time in which a schedule was enabled with one timing. A change takes a while."""

    minutes: int
    may_fire_after: datetime
    must_fire_after: datetime
    must_fire_before: datetime = NEVER
    may_fire_until: datetime = NEVER

    def allows(self, slot):
        is_on_time = slot.timestamp() % (60 * self.minutes) == 0
        return is_on_time and self.may_fire_after < slot <= self.may_fire_until

    def owed(self, now):
        period = timedelta(minutes=self.minutes)
        slot = EPOCH + ((self.must_fire_after - EPOCH) // period + 1) * period
        while slot < self.must_fire_before and slot <= now:
            yield slot
            slot += period


@dataclass
class Timeline:
    """One stored schedule, from its creation to its deletion."""

    actor: str
    overlap: str
    eras: list = field(default_factory=list)
    suppressed: set = field(default_factory=set)
    # After each change: the fires that were committed by then, and the token from then on.
    changes: list = field(default_factory=list)
    backfill_owes: set = field(default_factory=set)  # slots
    fires_when_disabled: set | None = None  # while it is disabled

    @property
    def may_drop_slots(self):
        return self.actor == "singleton" or self.overlap not in ("allow", "buffer_all")


class Promises:
    def __init__(self):
        self.calls = {}  # by token
        self.timelines = {}  # by schedule id
        self.runs = []
        self.broken = []
        self._sent = {}
        # By fire id. Each gives the fire's latest copy, if the store had it as `sent` by then.
        self.purged, self.ran_unguarded = {}, {}
        self.dropped = set()  # fires of which the broker or a dead worker has lost a message
        self.has_had_amnesia = self.has_had_a_death = False

    def require(self, holds, promise, *facts):
        """Raising here would be taken by the step that is held for an error of its own."""
        if not holds:
            self.broken.append(f"{promise}: {', '.join(map(str, facts))}")

    def raise_if_broken(self):
        if self.broken:
            raise Broken("\n".join(self.broken[:5]))

    def note_sent(self, message, latest_time):
        fire, call = message.fire, self.calls.get(message.token)
        due = (call and call.due) or fire.slot
        self.require(due <= latest_time, "early", f"due {due}", f"sent by {latest_time}", fire)
        first = self._sent.setdefault(fire.id, message)
        is_same = (first.fire.task_id, first.token) == (fire.task_id, message.token)
        self.require(is_same, "copies differ", first, message)
        copy = self.ran_unguarded.get(fire.id)
        self.require(copy is None or message.copy <= copy, "sent again though it ran", message)
        if not (self.has_had_amnesia or self.has_had_a_death):
            copy = self.purged.get(fire.id)
            self.require(copy is None or message.copy <= copy, "sent again though purged", message)

    def may_hang(self, fire):
        """Beside a worker without the guard, nothing is concluded about a message that is gone."""
        is_gone = fire.id in {*self.ran_unguarded, *self.purged, *self.dropped}
        return is_gone and bool(self.ran_unguarded)

    def note_start(self, run):
        message = run.message
        for earlier in self.runs:
            other = earlier.message
            if self._work_of(other) == self._work_of(message):
                self.require(_may_follow(earlier, run), "twice", other, message)
            elif self._key_of(message) and self._key_of(message) == self._key_of(other):
                self.require(self._gave_up(other.fire), "key used twice", other, message)
            if earlier.ending is None and not (earlier.is_cut_off or run.is_cut_off):
                self.require(not self._exclude(other.fire, message.fire), "overlap", other, message)
        self.runs.append(run)

    def check_all_done(self, history, now):
        """`history` has every fire, once the faults have stopped and all is quiet."""
        ran = {run.message.token for run in self.runs}
        used_keys = {self._key_of(run.message) for run in self.runs} - {None}
        excused = [self._sent[fire.id] for fire in history if self._is_excused(fire)]
        used_keys |= {self._key_of(message) for message in excused} - {None}
        excused_tokens = {message.token for message in excused}
        for token, call in self.calls.items():
            if call.must_run and call.idempotency_key not in used_keys:
                self.require(token in ran | excused_tokens, "lost", token, call)
            elif call.must_run is False:
                self.require(token not in ran, "ran though withdrawn", token, call)
        last_runs = {run.message.fire.id: run for run in self.runs}
        for fire in history:
            self._check_record(fire, last_runs.get(fire.id))
        by_schedule = defaultdict(list)
        for fire in history:
            if fire.source in ("schedule", "backfill"):
                by_schedule[fire.schedule_id].append(fire)
        for schedule_id, timeline in self.timelines.items():
            fires = by_schedule[schedule_id]
            self._check_slots(timeline, [fire for fire in fires if fire.source == "schedule"], now)
            self._check_changes(timeline, fires)
            self._check_backfills(timeline, [fire for fire in fires if fire.source == "backfill"])

    def _is_excused(self, fire):
        return self.may_hang(fire) or (fire.id in self.purged and fire.state in ("lost", "revoked"))

    def _check_record(self, fire, last_run):
        if self.ran_unguarded.get(fire.id) and not last_run:
            self.require(fire.state != "lost", "lost though it ran", fire)
        if self._is_excused(fire):
            return
        if last_run is None:
            timeline = self.timelines.get(fire.schedule_id)
            may_be_revoked = fire.idempotency_key or (timeline and timeline.may_drop_slots)
            self.require(may_be_revoked and fire.state == "revoked", "lost", fire)
        elif self._was_cut_off(fire) or last_run.ending == "retrying":
            self.require(fire.finished_at, "never ended", fire)
        else:
            self.require(fire.state == last_run.ending, "wrong history", last_run.ending, fire)

    def _check_slots(self, timeline, fires, now):
        fired = {fire.slot for fire in fires}
        for era in timeline.eras:
            for slot in era.owed(now):
                is_suppressed = timeline.may_drop_slots and slot in timeline.suppressed
                self.require(slot in fired or is_suppressed, "lost", f"slot {slot}", timeline)
        for fire in fires:
            is_slot = any(era.allows(fire.slot) for era in timeline.eras)
            self.require(is_slot, "change undone", "no such slot", fire, timeline)

    def _check_backfills(self, timeline, fires):
        fired = {fire.slot for fire in fires}
        self.require(fired >= timeline.backfill_owes, "lost", "backfill", fired, timeline)
        for fire in fires if timeline.fires_when_disabled is not None else ():
            self.require(fire.id in timeline.fires_when_disabled, "change undone", fire)

    def _check_changes(self, timeline, fires):
        for fire in fires:
            sent = self._sent.get(fire.id)
            for committed, token in timeline.changes if sent else ():
                self.require(fire.id in committed or sent.token >= token, "change undone", sent)

    def _work_of(self, message):
        """What must run once, whichever fire carries it."""
        fire = message.fire
        if fire.source in ("schedule", "backfill"):
            return fire.schedule_id, fire.slot
        return fire.id if fire.source == "manual" else message.token

    def _key_of(self, message):
        call = self.calls.get(message.token)
        return call and call.idempotency_key

    def _runs_of(self, fire):
        return [run for run in self.runs if run.message.fire.id == fire.id]

    def _was_cut_off(self, fire):
        return any(run.is_cut_off for run in self._runs_of(fire))

    def _gave_up(self, fire):
        ending = self._runs_of(fire)[-1].ending
        has_lost_its_retry = ending == "retrying" and fire.id in {*self.dropped, *self.purged}
        return self._was_cut_off(fire) or ending == "failed" or has_lost_its_retry

    def _exclude(self, one, other):
        if one.actor == other.actor == "singleton":
            return True
        timeline = self.timelines.get(one.schedule_id)
        return timeline and one.schedule_id == other.schedule_id and timeline.overlap != "allow"


def _may_follow(earlier, run):
    """Only the copy that won runs again: as its retry, or redelivered after its worker's end.

    A worker that froze for a whole lease just after its claim starts after its own redelivery.
    """
    before, message = earlier.message, run.message
    if (before.fire.id, before.copy) != (message.fire.id, message.copy):
        return False
    return message.retries > before.retries or earlier.is_cut_off or run.is_cut_off
