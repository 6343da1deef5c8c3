"""Generated stories of faults, played on the real tick, store and guard.

    TASKQ_MODEL_STORIES=5000 TASKQ_MODEL_SEED=7 pytest tests/simulation -k promises

steps       what a story is made of
world       plays one, with `user`, `workers` and `broker`, while `faults` strikes
promises    what must hold, from what users were told and what ran
safeguards  ways to break the product, each of which some story must expose
"""

import os

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings

from tests.simulation import steps
from tests.simulation.promises import Broken
from tests.simulation.safeguards import BREAKS
from tests.simulation.steps import Edit, Fault, Finish, Schedule, Start, Tick, Wait, Work
from tests.simulation.world import PENDING_TIMEOUT, World, rig
from tests.support.marks import on_sqlite

SEED = int(os.environ.get("TASKQ_MODEL_SEED", "1"))
IS_LONG = "TASKQ_MODEL_STORIES" in os.environ
STORIES = {"sqlite": 40, "postgresql": 20, "mysql": 20}  # `tox -e simulation` plays more.


def search(app, url, stories, phases):
    """Plays stories until one breaks a promise. Gives each one's world."""
    worlds = []
    with rig(app, url) as shared:

        @seed(SEED)
        @settings(
            max_examples=stories,
            phases=phases,
            deadline=None,
            database=None,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        )
        @given(steps.schedules, steps.stories)
        def play(schedules, story):
            worlds.append(World(shared, schedules).play(story))

        play()
    return worlds


@pytest.mark.timeout(0 if IS_LONG else 600)
def test_the_promises_hold(app, store_url, store_kind):
    stories = int(os.environ["TASKQ_MODEL_STORIES"]) if IS_LONG else STORIES[store_kind]
    # Shrinking a story takes minutes.
    worlds = search(app, store_url, stories, [Phase.generate, *[Phase.shrink] * IS_LONG])

    ran = [run.message for world in worlds for run in world.promises.runs]
    assert {message.fire.source for message in ran} >= {"schedule", "once", "backfill"}
    assert any(message.copy > 1 for message in ran)
    assert any(run.message.fire.id in w.promises.dropped for w in worlds for run in w.promises.runs)
    struck = worlds[0].faults.struck
    assert {effect for _, effect in struck} >= {"error", "outage", "crash", "others"}
    assert {point for point, _ in struck} >= {"begin", "statement", "committed", "published"}


# Stories that the search has found, cut down.
FOUND = {
    "a late fire of a deleted schedule": (
        [Schedule("plain", "skip")],
        [Wait(11), Tick(0), Wait(310), Tick(0), Edit(0, "delete"), Work(0, finishes=False)],
    ),
    "a clock set back just after the pending timeout": (
        [Schedule("plain", "skip")],
        [Wait(11), Tick(0), Wait(PENDING_TIMEOUT), Tick(0), Wait(-2), Work(0, finishes=False)],
    ),
    "the retry of a run that was taken for lost": (
        [Schedule("plain", "skip")],
        [
            *(Tick(0), Wait(60), Tick(0), Start(0, 0), Wait(31, workers_are_frozen=True), Tick(0)),
            *(Wait(1), Finish(0, 0, "retrying"), Work(0, finishes=False)),
        ],
    ),
}


@on_sqlite
@pytest.mark.parametrize("name", FOUND)
def test_the_promises_hold_in_a_known_story(app, store_url, name):
    schedules, story = FOUND[name]
    with rig(app, store_url) as shared:
        assert World(shared, schedules).play(story).promises.runs


def test_a_step_does_not_wait_for_the_one_that_is_held(app, store_url):
    """If it did, the server would end the held transaction in a way that no story tells."""
    story = [Tick(0, Fault("commit", 0, (Tick(1), Tick(2)))), Wait(60)]
    with rig(app, store_url) as shared:
        assert World(shared, [Schedule("plain", "allow")]).play(story).promises.runs
        assert shared.faults.struck["commit", "others"]


@on_sqlite
@pytest.mark.parametrize("safeguard", BREAKS)
def test_a_broken_safeguard_is_caught(app, store_url, monkeypatch, safeguard):
    break_it, promises, schedule, story = BREAKS[safeguard]

    def play():
        if story is None:
            return search(app, store_url, 1000, [Phase.generate])
        with rig(app, store_url) as shared:
            return World(shared, [schedule]).play(story)

    if story:
        play()
    break_it(monkeypatch)

    with pytest.raises(Broken, match=f"^({'|'.join(promises)}):"):
        play()
