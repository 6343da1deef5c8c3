from datetime import UTC, datetime, timedelta

import pytest

from celery_taskq_beat.rules.lookout import Lookout

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


def watch(lookout, start, end, caught_up_at=lambda _: LONG_AGO):
    """Looks whenever one is due, and gives how often that was."""
    looks = 0
    for now in (tenths / 10 for tenths in range(start * 10, end * 10 + 1)):
        if lookout.wants_look(now):
            lookout.note_answer(now, caught_up_at(now))
            looks += 1
    return looks


@pytest.fixture
def lookout():
    lookout = Lookout()
    assert lookout.expect("first", 0) == 13
    return lookout


def test_a_worker_that_meets_no_repeat_never_looks():
    lookout = Lookout()
    lookout.note_outage(0)
    assert watch(lookout, 0, 100) == 0


@pytest.mark.parametrize(("turn_at", "may_claim"), [(11, False), (12, True), (500, True)])
def test_a_repeat_may_claim_after_twelve_calm_seconds(lookout, turn_at, may_claim):
    watch(lookout, 0, turn_at)
    assert lookout.release("first", turn_at) == may_claim


def test_later_repeats_share_the_wait_until_the_watch_ends(lookout):
    watch(lookout, 0, 5)
    assert lookout.expect("second", 5) == 8
    watch(lookout, 5, 20)
    assert lookout.expect("third", 20) == 0
    assert all([lookout.release(token, 20) for token in ("first", "second", "third")])  # noqa: C419
    watch(lookout, 20, 50)
    assert watch(lookout, 50, 100) == 0
    assert lookout.expect("fourth", 100) == 13


@pytest.mark.parametrize("outage_at", [8, 500])
@pytest.mark.parametrize(("calm", "may_claim"), [(11, False), (13, True)])
def test_an_outage_starts_the_wait_anew(lookout, outage_at, calm, may_claim):
    watch(lookout, 0, outage_at)
    lookout.note_outage(outage_at)
    watch(lookout, outage_at, outage_at + calm)
    assert lookout.release("first", outage_at + calm) == may_claim


@pytest.mark.parametrize(("turn_at", "may_claim"), [(71, False), (72, True)])
def test_the_wait_lasts_while_any_worker_is_catching_up(lookout, turn_at, may_claim):
    def every_five_seconds_for_a_minute(now):
        return LONG_AGO + timedelta(seconds=min(now, 60) // 5)

    watch(lookout, 0, turn_at, every_five_seconds_for_a_minute)
    assert lookout.release("first", turn_at) == may_claim


def test_time_in_which_the_worker_was_frozen_does_not_count(lookout):
    watch(lookout, 0, 2)
    watch(lookout, 60, 62)
    assert not lookout.release("first", 62)


def test_an_old_answer_clears_nothing(lookout):
    watch(lookout, 0, 20)
    assert not lookout.release("first", 24)


def test_a_repeat_with_a_distant_eta_is_watched_for_only_shortly_before():
    lookout = Lookout()
    lookout.expect("distant", 0, eta_in=600)
    assert watch(lookout, 0, 570) == 0
    watch(lookout, 570, 600)
    assert lookout.release("distant", 600)


def test_repeats_that_the_broker_has_taken_back_are_not_watched_for(lookout):
    lookout.forget_all()
    assert watch(lookout, 0, 100) == 0
