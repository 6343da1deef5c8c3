"""Random stories of changes to one schedule, checked against a walk over days and stock beat."""

import os
import random
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta
from itertools import takewhile
from zoneinfo import ZoneInfo

import pytest
from celery.schedules import crontab

from celery_taskq_beat import InvalidInput, create_schedule, get_schedule
from celery_taskq_beat.rules.position import carry_of
from tests.support.marks import on_sqlite

SEEDS = range(int(os.environ.get("TASKQ_TEST_STORIES", "6")))
STEPS = 30
ZONES = ["UTC", "Europe/Berlin", "America/New_York", "Asia/Kathmandu", "Pacific/Auckland"]
TICK = timedelta.resolution


class Rule:
    """Its hours keep clear of those that daylight saving skips or repeats."""

    def __init__(self, dice, most_hours=3):
        self.minute = dice.choice([0, 5, 30])
        self.hours = sorted(dice.sample(range(4, 24), dice.randint(1, most_hours)))
        self.weekdays = sorted(dice.sample(range(7), dice.choice([7, 7, 7, 5, 1])))
        hours, weekdays = (",".join(map(str, field)) for field in (self.hours, self.weekdays))
        self.text = f"{self.minute} {hours} * * {weekdays}"

    def crontab(self, **options):
        return crontab(self.minute, self.hours, day_of_week=self.weekdays, **options)

    def after(self, wall):
        day = wall.date()
        while True:
            for hour in self.hours if day.isoweekday() % 7 in self.weekdays else ():
                if (slot := datetime.combine(day, time(hour, self.minute))) > wall:
                    yield slot
            day += timedelta(days=1)


class Diary:
    """The slots that a schedule has had, worked out on the wall clock with no code of ours."""

    def __init__(self, rule, zone, now):
        self.rule, self.zone = rule, ZoneInfo(zone)
        self.slots, self.skipped = [], set()
        self._last, self._done_until = datetime.min, self.wall(now)

    def wall(self, moment):
        return moment.astimezone(self.zone).replace(tzinfo=None)

    def instant(self, wall):
        return wall.replace(tzinfo=self.zone).astimezone(UTC)

    def reach(self, now):
        for wall in self.rule.after(self._done_until):
            slot = self.instant(wall)
            if slot > now:
                return
            self._last = self._done_until = wall
            self.slots += [] if wall in self.skipped else [slot]

    def latest(self, now):
        week = self.rule.after(self.wall(now) - timedelta(days=8))
        return max(takewhile(now.__ge__, map(self.instant, week)))

    def change_rule(self, rule, now):
        self.rule, self._done_until = rule, max(self._last, self.wall(now))

    def change_zone(self, zone, now):
        upcoming = next(w for w in self.rule.after(self._done_until) if w not in self.skipped)
        self.zone = ZoneInfo(zone)
        self._done_until = max(self._last, min(self.wall(now), upcoming - TICK))


def span(dice):
    return timedelta(minutes=dice.choice([2, 45, 400, 1500, 4000]) * dice.random())


@on_sqlite
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("is_declared", [False, True])
def test_every_slot_fires_once_or_is_on_record(app, beat, seed, is_declared):
    dice = random.Random(seed)
    app.conf.taskq_history_retention = "400d"
    diary = Diary(Rule(dice), dice.choice(ZONES), beat.now)
    options = {
        "catch_up": dice.choice(["all", "latest", "none"]),
        "jitter": dice.choice([0, 0, 40]),
    }
    fired, adopted = [], set()

    def store():
        given = {"timezone": diary.zone.key, "args": [dice.random()], **options}
        if not is_declared:
            return create_schedule("note", diary.rule.text, name="job", replace=True, **given)
        app.conf.beat_schedule = {"job": {"task": "note", "schedule": diary.rule.text, **given}}
        beat.restart()
        fired.extend(beat.advance())
        stored = get_schedule("note", "job")
        # A declaration may owe the latest slot that its new timing had before it was deployed.
        adopted.update({diary.latest(beat.now)} & {*carry_of(stored.row).owed})
        return stored

    def skip():
        slot = handle.refresh().next_slot
        if slot and slot > beat.now:
            diary.skipped.add(diary.wall(handle.skip_next()))

    def unskip():
        with suppress(InvalidInput):
            diary.skipped.remove(diary.wall(handle.unskip()))

    handle = store()
    steps = [
        *[lambda: fired.extend(beat.advance(span(dice)))] * 3,
        *[lambda: beat.clock.advance(span(dice))] * 2,
        *[lambda: (diary.change_rule(Rule(dice), beat.now), store())] * 2,
        *[lambda: handle.enable(catch_up=dice.random() < 0.5)] * 2,
        lambda: (diary.change_zone(dice.choice(ZONES), beat.now), store()),
        *(store, beat.restart, handle.disable, skip, unskip),
    ]
    for _ in range(STEPS):
        dice.choice(steps)()
        diary.reach(beat.now)
    handle.enable()
    end = max(beat.now, handle.next_slot) + timedelta(minutes=2)
    fired += beat.advance_to(end)
    diary.reach(end)

    had = Counter([*diary.slots, *adopted.difference(diary.slots)])
    ran = Counter(task.slot for task in fired)
    assert not ran - had, "These fired twice, or were never slots."
    assert all(task.slot <= task.sent_at for task in fired)
    left, records = sorted((had - ran).elements()), handle.skipped(1000)
    for record in reversed(records):
        # The record of a period that an edit passed over names a slot that was never in force.
        if record.reason != "operator" and (record.reason != "edited" or record.slot in had):
            first = left.index(record.slot)
            assert len(left) >= first + record.slots
            del left[first : first + record.slots]
    assert left == [], "These vanished."
    assert sum(record.reason == "operator" for record in records) == len(diary.skipped)


class StockBeat:
    """Asks Celery's own `crontab`. Its state file keeps an entry's last run through any edit."""

    def __init__(self, app, now):
        self.runs = []  # the day of each run, with that of its slot if it ran a day late
        self._app, self._now, self._last_run_at = app, now, now

    def run(self, rule, start, end):
        self._now = start
        entry = rule.crontab(app=self._app, nowfun=lambda: self._now)
        while self._now <= end:
            is_due, seconds = entry.is_due(self._last_run_at)
            if is_due:
                self._last_run_at = self._now
                slot = Diary(rule, "UTC", start).latest(self._now)
                self.runs.append({self._now.date(), slot.date()})
            self._now += timedelta(seconds=max(seconds, 1))


@on_sqlite
@pytest.mark.parametrize("seed", SEEDS)
def test_a_declaration_misses_no_day_on_which_stock_beat_runs_it(app, beat, seed):
    dice = random.Random(seed)
    stock, rule, fired = StockBeat(app, beat.now), Rule(dice, most_hours=1), []
    for _ in range(STEPS // 2):
        app.conf.beat_schedule = {"job": {"task": "note", "schedule": rule.crontab()}}
        beat.restart()
        started = beat.now
        fired += beat.advance(span(dice))
        stock.run(rule, started, beat.now)
        beat.clock.advance(span(dice))
        rule = Rule(dice, most_hours=1) if dice.random() < 0.7 else rule
    ours = {task.sent_at.date() for task in fired}
    assert stock.runs
    assert [days for days in stock.runs if not days & ours] == []
