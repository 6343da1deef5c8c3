"""The steps of a story, and how Hypothesis draws them. A failing story prints as these."""

from itertools import chain
from typing import NamedTuple

from hypothesis import strategies as st

BEATS = 3
WORKERS = 2
OVERLAPS = ("allow", "skip", "buffer_one", "buffer_all", "cancel_other")


class Fault(NamedTuple):
    """What happens the `nth` time that a step passes a point of that kind."""

    point: str  # see `faults.Faults`
    nth: int
    effect: str | tuple  # "error", "outage", "crash", or the steps that others take meanwhile


class Wait(NamedTuple):
    seconds: float  # below zero, the clock is set back
    workers_are_frozen: bool = False


class Tick(NamedTuple):
    beat: int
    fault: Fault | None = None


class Harvest(NamedTuple):
    beat: int
    fault: Fault | None = None


class Restart(NamedTuple):
    beat: int
    fault: Fault | None = None


class Start(NamedTuple):
    worker: int
    message: int  # any in the broker, so they arrive in any order
    stays_in_broker: bool = False  # and so is delivered again
    fault: Fault | None = None


class Finish(NamedTuple):
    worker: int
    run: int
    ending: str
    fault: Fault | None = None


class Work(NamedTuple):
    """The worker starts all that the broker has, and may see it through."""

    worker: int
    finishes: bool


class KillWorker(NamedTuple):
    worker: int
    acks_late: bool


class Prefetch(NamedTuple):
    """The worker takes a message and does not start it yet."""

    worker: int
    message: int


class Forget(NamedTuple):
    pushes: int | None = None  # the latest ones, as in a failover; or everything


class Purge(NamedTuple):
    pass


class Unguarded(NamedTuple):
    """A worker without the guard runs a message. It serves the queue from then on."""

    message: int


class Once(NamedTuple):
    """Stores a one-off, or moves the one that has the key."""

    run_key: str
    actor: str
    seconds: float
    idempotency_key: str | None = None
    fault: Fault | None = None


class Cancel(NamedTuple):
    run_key: str
    fault: Fault | None = None


class Delay(NamedTuple):
    """`singleton.delay()`"""

    fault: Fault | None = None


class Edit(NamedTuple):
    schedule: int
    action: str
    fault: Fault | None = None


class Schedule(NamedTuple):
    actor: str
    overlap: str
    has_factory: bool = False


def _weighted(*pairs):
    choices = [strategy for weight, strategy in pairs for _ in range(weight)]
    return st.sampled_from(choices).flatmap(lambda chosen: chosen)


def _build(kind, *fields):
    return st.tuples(*fields).map(kind._make)


def _faults(effects, **most_passes):
    places = [(point, nth) for point, most in most_passes.items() for nth in range(most)]
    return st.builds(lambda at, effect: Fault(*at, effect), _pick(places), effects)


def _steps(effects):
    in_tick = _weighted(
        (2, st.none()),
        (1, _faults(effects, connect=10)),
        (1, _faults(effects, statement=40, answer=40)),
        (3, _faults(effects, begin=3, commit=3, committed=3, publish=3, published=3)),
    )
    in_harvest = st.none() | _faults(
        effects, begin=1, statement=6, answer=6, commit=1, committed=1, publish=1, published=1
    )
    in_call = st.none() | _faults(effects, connect=2, statement=5, answer=5, commit=2, committed=2)
    seconds = _pick([0, 1, 11, 11, 20, 31, 31, 60, 60, 60, 130, 310, -2, -45])
    endings = _pick(["succeeded", "succeeded", "failed", "retrying"])
    return _weighted(
        (5, _build(Wait, seconds, _pick([False] * 7 + [True]))),
        (8, _build(Tick, _beat, in_tick)),
        (1, _build(Harvest, _beat, in_harvest)),
        (3, _build(Start, _worker, _index, st.booleans(), in_call)),
        (2, _build(Finish, _worker, _index, endings, in_call)),
        (3, _build(Work, _worker, st.booleans())),
        (4, _build(Once, _key, _actor, _delay, _pick([None, None, "x", "y"]), in_call)),
        (1, _build(Cancel, _key, in_call)),
        (2, _build(Edit, _pick(range(3)), _action, in_call)),
        (1, _build(Delay, in_call)),
        (1, _build(Prefetch, _worker, _index)),
        (1, _build(KillWorker, _worker, st.booleans()) | _build(Restart, _beat, in_call)),
    )


_pick = st.sampled_from
_beat, _worker, _index = _pick(range(BEATS)), _pick(range(WORKERS)), _pick(range(-3, 3))
_key, _actor = _pick("abc"), _pick(["plain", "plain", "singleton"])
_delay = _pick([-5, 0, 0, 0.000001, 10, 45, 200])
_action = _pick(["arguments", "timing", "switch", "switch", "delete", "run_now", "backfill"])
_mishap = _pick(["error", "outage", "crash"])
_meanwhile = st.lists(_steps(_mishap), min_size=1, max_size=5).map(tuple)
_step = _steps(_weighted((1, _mishap), (2, _meanwhile)))


# Single steps would seldom fall into the orders that matter most, so scenes lead up to those.
@st.composite
def _race_for_a_claim(draw):
    """A tick that has read what is due, and a rival who is after the same rows."""
    beat, key = draw(_beat), draw(_key)
    rival = st.one_of(
        _build(Once, st.just(key), _actor, _delay, st.none(), st.none()),
        st.just(Cancel(key)),
        _build(Edit, _pick(range(3)), _action, st.none()),
        st.just(Tick((beat + 1) % BEATS)),
    )
    rivals = st.lists(rival, min_size=1, max_size=3).map(tuple)
    fault = draw(_faults(rivals, begin=2) | _faults(rivals, begin=3, commit=2, committed=2))
    lead_up = draw(_pick([[], [Wait(60)]]))
    return [Tick(beat), *lead_up, Once(key, "plain", 0), Tick(beat, fault)]


@st.composite
def _second_copy(draw):
    """A beat that sends and does not settle in time, and a worker that has one of the copies."""
    beat, worker = draw(_beat), draw(_worker)
    other = Tick((beat + 1) % BEATS)
    takeover = (Wait(11), other)
    work = (Start(worker, -1, draw(st.booleans())),)
    fault = draw(_faults(_pick(["error", "crash", takeover, takeover + work, work]), published=1))
    sequel = _pick([[], [Finish(worker, -1, "retrying")], [KillWorker(worker, False), Wait(31)]])
    once = Once(draw(_key), draw(_actor), 0)
    return [Tick(beat), other, once, Tick(beat, fault), *takeover, *work, *draw(sequel)]


@st.composite
def _race_for_a_backfill(draw):
    beat, place = draw(_beat), draw(_pick(range(3)))
    fault = Fault("begin", draw(_pick(range(4))), (Edit(place, draw(_action)),))
    return [Tick(beat), Edit(place, "backfill"), Tick(beat, fault)]


@st.composite
def _lost_message(draw):
    """A fire is sent, something befalls its message, and beat may get time to find that out."""
    beat, worker = draw(_beat), draw(_worker)
    mishaps = [
        *[[Forget()], [Forget(1)], [Purge()], [Prefetch(worker, -1), KillWorker(worker, False)]]
        * 2,
        [Prefetch(worker, -1)],
        [Unguarded(-1), *draw(_pick([[], [Forget()]]))],
    ]
    once = Once(draw(_key), draw(_actor), 0, draw(_pick([None, "x"])))
    rounds = [Wait(11), Tick(beat)] * draw(_pick([0, 2, 5]))
    return [once, Tick(beat), *draw(_pick(mishaps)), *rounds]


_scene = _weighted(
    (24, _step.map(lambda step: [step])),
    (4, _race_for_a_claim()),
    (2, _second_copy()),
    (1, _race_for_a_backfill()),
    (2, _lost_message()),
)
stories = st.lists(_scene, min_size=12, max_size=25).map(lambda scenes: list(chain(*scenes)))
schedules = st.lists(
    _build(Schedule, _actor, _pick(["allow", *OVERLAPS]), _pick([False, False, False, True])),
    min_size=1,
    max_size=3,
)
