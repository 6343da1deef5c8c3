from datetime import UTC, datetime, timedelta

import pytest

from celery_taskq_beat.rules.lookout import Lookout

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


def watch(lookout, start, end, caught_up_at=lambda _: LONG_AGO):
    """Looks whenever one is due, and gives how often that was."""
    looks = 0
    for now in (tenths / 10 for tenths in range(start * 10, end * 10 + 1)):
        if lookout.is_due(now):
            lookout.note_answer(now, caught_up_at(now))
            looks += 1
    return looks


@pytest.fixture
def lookout():
    lookout = Lookout()
    assert lookout.expect_repeat(0) == 13
    return lookout


def test_a_worker_that_meets_no_repeat_never_looks():
    lookout = Lookout()
    lookout.note_outage()
    assert watch(lookout, 0, 100) == 0


def test_a_repeat_is_cleared_after_twelve_calm_seconds(lookout):
    watch(lookout, 0, 11)
    assert not lookout.clears(0)
    watch(lookout, 11, 12)
    assert lookout.clears(0)


def test_later_repeats_share_the_wait_until_the_watch_ends(lookout):
    watch(lookout, 0, 5)
    assert lookout.expect_repeat(5) == 8
    watch(lookout, 5, 20)
    assert lookout.expect_repeat(20) == 0
    watch(lookout, 20, 50)
    assert watch(lookout, 50, 100) == 0
    assert (lookout.expect_repeat(100), lookout.clears(20)) == (13, True)


@pytest.mark.parametrize("outage_at", [8, 500])
def test_an_outage_starts_the_wait_anew_for_a_repeat_that_has_not_started(lookout, outage_at):
    watch(lookout, 0, outage_at)
    lookout.note_outage()
    watch(lookout, outage_at, outage_at + 11)
    assert not lookout.clears(0)
    watch(lookout, outage_at + 11, outage_at + 13)
    assert lookout.clears(0)


def test_the_wait_lasts_while_any_worker_is_catching_up(lookout):
    def every_five_seconds_for_a_minute(now):
        return LONG_AGO + timedelta(seconds=min(now, 60) // 5)

    watch(lookout, 0, 71, every_five_seconds_for_a_minute)
    assert not lookout.clears(0)
    watch(lookout, 71, 72, every_five_seconds_for_a_minute)
    assert lookout.clears(0)


def test_time_in_which_the_worker_was_frozen_does_not_count(lookout):
    watch(lookout, 0, 2)
    watch(lookout, 60, 62)
    assert not lookout.clears(0)
