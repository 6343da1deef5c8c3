"""The guard's decisions on every database, with no worker and a manual clock."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from itertools import count

import pytest
from celery import Task, chain, chord, group
from celery.exceptions import Ignore
from sqlalchemy import event, func, select
from sqlalchemy.exc import OperationalError

from celery_taskq_beat import StoreUnavailable, canvas
from celery_taskq_beat.headers import headers_of
from celery_taskq_beat.rules import runs as rules
from celery_taskq_beat.rules.attempts import Outcome, attempt_of
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import keys, load, runs, tables
from celery_taskq_beat.store.run_tables import members
from celery_taskq_beat.testing import ManualClock
from celery_taskq_beat.worker.context import current_fire
from celery_taskq_beat.worker.guard import Guard
from celery_taskq_beat.worker.inline import run_inline
from celery_taskq_beat.worker.keeper import Keeper
from tests.support.fires import SLOT, Outbox, delivery, new_fire

SUCCEEDED = Outcome("succeeded")


class Lonely(Task):
    admits_calls, singleton, max_pending, unique_for = True, True, None, None


def nothing():
    pass


class World(Outbox):
    def __init__(self, app, url):
        app.conf.taskq_url = url
        app.task(name="lonely", base=Lonely, shared=False)(nothing)
        self.clock = ManualClock(SLOT)
        self.runtime = Runtime(app, clock=self.clock).install()
        self.guard = Guard(self.runtime, "w1", timeout=20)
        self._names = count()
        super().__init__(app, self.runtime.database)

    def start(self, attempt):
        return self.guard.start(attempt).action

    def running(self, fire, **which):
        attempt = delivery(fire, **which)
        assert self.guard.start(attempt) == rules.RUN
        return attempt

    def state(self, fire):
        return self.row(fire).state

    def mark_lost(self):
        with self.database.connect() as link:
            return runs.mark_lost(link)

    def blocks(self, fire):
        with self.database.connect() as link:
            blocking = load.blocking(link, self.runtime.settings.pending_timeout)
            return (
                fire.id in link.execute(select(tables.fires.c.id).where(blocking)).scalars().all()
            )

    def schedule(self, overlap):
        blanks = {str: "", int: 0, float: 0, bool: False}
        row = {
            column.name: blanks.get(getattr(column.type, "impl", column.type).python_type, SLOT)
            for column in tables.schedules.c
            if not column.nullable and column.name != "id"
        }
        row |= {"name": str(next(self._names)), "overlap": overlap, "payload": b""}
        with self.database.connect() as link:
            return link.execute(tables.schedules.insert(), row).inserted_primary_key[0]

    def tasks_of(self, fire, copy=1):
        """A new attempt for each task of the canvas, by task name."""
        prepared = canvas.prepare(self.app, self.message(fire).call, fire, headers_of(fire, copy))
        return {
            task.task: attempt_of(task.options["headers"], task.id) for task in _tasks(prepared)
        }

    def run(self, attempt, outcome=SUCCEEDED):
        assert self.guard.start(attempt) == rules.RUN
        self.guard.finish(attempt, outcome)

    def close(self):
        self.guard.close()


def _tasks(node):
    if not node.subtask_type:
        return [node]
    parts = [*node.tasks, *([node.body] if node.subtask_type == "chord" else [])]
    return [task for part in parts for task in _tasks(part)]


@pytest.fixture
def world(app, migrated_url):
    with closing(World(app, migrated_url)) as world:
        yield world


def statements_of(guard):
    seen = []
    event.listen(
        guard.access.database.engine, "before_cursor_execute", lambda *a: seen.append(a[2])
    )
    return seen


@pytest.mark.parametrize("settled", [True, False])
def test_a_run_is_two_statements(world, settled):
    fire = world.add(settled=settled)
    seen = statements_of(world.guard)
    attempt = world.running(fire)
    world.clock.advance(seconds=3)
    world.guard.finish(attempt, SUCCEEDED)
    row = world.row(fire)
    assert len(seen) == 2
    assert (row.state, row.worker, row.error, row.sent_at) == ("succeeded", "w1", None, SLOT)
    assert (row.started_at, row.finished_at) == (SLOT, SLOT + timedelta(seconds=3))


def test_of_racing_copies_one_runs(world):
    with ThreadPoolExecutor(6) as pool:
        for _ in range(5):
            fire = world.add()
            actions = pool.map(world.start, [delivery(fire, copy) for copy in range(1, 7)])
            assert sorted(actions) == ["drop"] * 5 + ["run"]


@pytest.mark.parametrize("ending", ["succeeded", "failed", "retrying", "requeued", "lost"])
def test_another_copy_changes_nothing_whatever_became_of_the_winner(world, ending):
    fire = world.add()
    world.run(delivery(fire, copy=2), Outcome(ending))
    before = world.row(fire)
    assert world.start(delivery(fire, copy=1)) == "drop"
    assert world.guard.finish(delivery(fire, copy=3), Outcome("expired")).action == "drop"
    assert world.row(fire) == before


def test_a_retry_blocks_from_its_eta_and_runs_once(world):
    fire = world.add()
    world.run(delivery(fire), Outcome("retrying", "Busy", SLOT + timedelta(hours=2)))
    assert world.start(delivery(fire)) == "drop"
    world.clock.advance(hours=2, minutes=30)
    assert world.blocks(fire)
    seen = statements_of(world.guard)
    world.run(delivery(fire, retries=1))
    row = world.row(fire)
    assert (row.state, row.retries, row.started_at, row.error) == ("succeeded", 1, SLOT, None)
    assert len(seen) == 2
    assert world.start(delivery(fire, retries=1)) == "drop"


def test_a_retry_may_start_before_the_earlier_attempt_has_told_its_end(world):
    fire = world.add()
    first, second = world.running(fire), world.running(fire, retries=1)
    world.guard.finish(first, Outcome("retrying"))
    assert world.state(fire) == "running"
    world.guard.finish(second, Outcome("failed", "Boom"))
    assert (world.state(fire), world.row(fire).error) == ("failed", "Boom")


def test_a_requeued_attempt_runs_again(world):
    fire = world.add()
    world.run(delivery(fire), Outcome("requeued"))
    world.run(delivery(fire))
    assert (world.state(fire), world.row(fire).retries) == ("succeeded", 0)


def test_a_redelivery_waits_while_the_lease_is_renewed_and_runs_once_it_is_not(world):
    fire = world.add()
    first = world.running(fire)
    for _ in range(3):
        world.clock.advance(seconds=25)
        world.guard.renew([first])
        assert (world.start(delivery(fire)), world.mark_lost()) == ("wait", 0)
    world.clock.advance(seconds=31)
    second = world.running(fire)
    world.guard.finish(first, Outcome("failed"))
    assert world.state(fire) == "running"
    world.guard.finish(second, SUCCEEDED)
    assert world.start(delivery(fire)) == "drop"


def test_a_claim_whose_answer_was_lost_can_be_repeated(world):
    attempt = world.running(world.add())
    assert world.start(attempt) == "run"


def test_lost_gives_way_to_a_renewal_and_to_a_real_outcome(world):
    renewed, ended = world.add(), world.add()
    attempts = [world.running(renewed), world.running(ended)]
    world.clock.advance(seconds=29)
    assert world.mark_lost() == 0
    world.clock.advance(seconds=2)
    assert (world.mark_lost(), world.state(ended), world.blocks(ended)) == (2, "lost", False)
    world.guard.renew(attempts[:1])
    world.guard.finish(attempts[1], SUCCEEDED)
    assert [(row.state, row.error) for row in map(world.row, (renewed, ended))] == [
        ("running", None),
        ("succeeded", None),
    ]


def test_the_keeper_renews_all_long_runs_in_one_statement_and_short_ones_in_none(world):
    keeper, fires = Keeper(world.guard), [world.add() for _ in range(20)]
    for fire in fires:
        keeper.hold(world.running(fire))
    seen = statements_of(world.guard)
    keeper.step()
    assert not seen
    world.clock.advance(seconds=20)
    keeper.step()
    assert len(seen) == 1
    world.clock.advance(seconds=20)
    assert world.mark_lost() == 0


def test_what_ran_during_an_outage_is_recorded_after(world):
    ended, running = world.add(), world.add()
    world.clock.advance(minutes=5)
    times = {"started_at": SLOT, "finished_at": SLOT + timedelta(seconds=1)}
    world.guard.finish(delivery(ended), Outcome("succeeded", **times))
    world.guard.renew([delivery(running)])
    row = world.row(ended)
    assert (row.state, row.started_at, row.finished_at) == ("succeeded", *times.values())
    assert world.state(running) == "running"
    assert world.start(delivery(ended, 2)) == world.start(delivery(running, 2)) == "drop"


def test_a_delivery_that_cannot_be_running_is_not_claimed_by_a_renewal(world):
    fire = world.add()
    world.guard.renew([delivery(fire, copy=2), delivery(fire, is_redelivered=True)])
    assert world.state(fire) == "sent"


def test_an_unsettled_repeat_is_dropped_or_waits_and_claims_nothing(world):
    ended, unclaimed, lapsed = world.add(), world.add(), world.add()
    world.run(delivery(ended))
    world.running(lapsed)
    world.clock.advance(minutes=1)
    repeats = [delivery(fire, is_redelivered=True) for fire in (ended, unclaimed, lapsed)]
    assert [world.guard.screen(each).action for each in repeats] == ["drop", "wait", "wait"]
    assert world.state(unclaimed) == "sent"


def test_a_worker_that_is_catching_up_holds_back_the_repeats_of_all(world):
    slow, watching = Keeper(world.guard), Keeper(world.guard)
    fires = [world.add() for _ in range(60)]
    for fire in fires:
        slow.report(delivery(fire), SUCCEEDED)
    with refusing(world.guard), pytest.raises(StoreUnavailable):
        slow.step()

    while not watching.lookout.release("a repeat", world.clock.monotonic()):
        assert world.clock.monotonic() < 60
        slow.step(), watching.step()
        world.clock.advance(0.5)
    assert {world.state(fire) for fire in fires} == {"succeeded"}


def test_a_store_that_is_not_migrated_holds_up_only_the_repeats(world, caplog):
    keeper, fire = Keeper(world.guard), world.add()
    keeper.report(world.running(fire), SUCCEEDED)
    with refusing(world.guard), pytest.raises(StoreUnavailable):
        keeper.step()
    keeper.lookout.expect("a repeat", 0)
    with refusing(world.guard, "taskq_catching_up"):
        for _ in range(20):
            world.clock.advance(1)
            keeper.step()
    assert (world.state(fire), keeper.lookout.release("a repeat", 20)) == ("succeeded", False)
    assert caplog.text.count("may be repeats wait") == 1


@contextmanager
def refusing(guard, table=""):
    def refuse(_connection, _cursor, statement, *_):
        if table in statement:
            raise OperationalError(None, None, OSError("refused"))

    event.listen(guard.access.database.engine, "before_cursor_execute", refuse)
    yield
    event.remove(guard.access.database.engine, "before_cursor_execute", refuse)


def test_an_unknown_fire_runs_and_is_recorded_if_it_appears(world):
    fire, keeper = new_fire(), Keeper(world.guard)
    attempt = delivery(fire)
    assert world.guard.start(attempt) == rules.UNRECORDED
    keeper.report(attempt, SUCCEEDED)
    keeper.step()
    world.add(id=fire.id)
    world.clock.advance(seconds=5)
    keeper.step()
    assert world.state(fire) == "succeeded"


def test_a_cancelled_fire_is_revoked_by_one_copy(world):
    fire = world.add(schedule_id=7, source="schedule")
    with world.database.connect() as link:
        load.revoke_unstarted(link, [7])
    assert [world.start(delivery(fire, copy)) for copy in (1, 2, 1)] == ["revoke", "drop", "drop"]
    assert "cancel_other" in world.row(fire).error


@pytest.mark.parametrize(
    ("actor", "source", "overlap", "action"),
    [
        ("note", "schedule", "allow", "run"),
        ("note", "schedule", "skip", "revoke"),
        ("note", "schedule", "cancel_other", "revoke"),
        ("note", "schedule", "buffer_one", "wait"),
        ("note", "schedule", "buffer_all", "wait"),
        ("note", "manual", "skip", "wait"),
        ("lonely", "schedule", "allow", "revoke"),
        ("lonely", "schedule", "buffer_all", "wait"),
        ("lonely", "once", None, "wait"),
        ("lonely", "call", None, "wait"),
    ],
)
@pytest.mark.parametrize("history", ["unstarted", "retrying", "lost"])
def test_what_turns_up_late_is_admitted_anew(world, history, actor, source, overlap, action):
    fields = {"source": source, "schedule_id": overlap and world.schedule(overlap)}
    late = world.add(actor, **fields)
    if history != "unstarted":
        world.run(delivery(late), Outcome(history))
        action = "wait" if overlap == "cancel_other" else action
    retries = int(history == "retrying")
    world.clock.advance(minutes=61)
    assert not world.blocks(late)
    rival = world.add(actor, **fields)

    assert world.start(delivery(late, retries=retries)) == action
    if action == "revoke":
        assert (world.state(late), "late" in world.row(late).error) == ("revoked", True)
    if action == "wait":
        assert world.blocks(late)
        attempt = world.running(rival)
        assert world.start(delivery(late, retries=retries)) == "wait"
        world.guard.finish(attempt, SUCCEEDED)
        world.running(late, retries=retries)


def test_a_late_slot_of_a_deleted_schedule_waits_its_turn(world):
    late = world.add(source="schedule", schedule_id=404)
    world.clock.advance(hours=2)
    world.running(world.add(source="schedule", schedule_id=404))
    assert world.start(delivery(late)) == "wait"


def test_late_fires_take_turns(world):
    fires = [world.add("lonely") for _ in range(4)]
    world.clock.advance(hours=2)
    attempts = [delivery(fire) for fire in fires]
    with ThreadPoolExecutor(4) as pool:
        while attempts:
            actions = list(pool.map(world.start, attempts))
            assert sorted(actions) == ["run"] + ["wait"] * (len(attempts) - 1)
            world.guard.finish(attempts.pop(actions.index("run")), SUCCEEDED)


def test_a_fire_that_is_over_a_minute_from_late_is_not_suppressed(world):
    fields = {"source": "schedule", "schedule_id": world.schedule("skip")}
    fire, _forced = world.add(**fields), world.add(**fields)
    world.clock.advance(minutes=58, seconds=59)
    assert world.start(delivery(fire)) == "run"


def test_a_lost_fire_stays_down_once_another_has_taken_its_place(world):
    keyed, resent = world.add(idempotency_key="k"), world.add()
    for fire in (keyed, resent):
        world.run(delivery(fire), Outcome("lost"))
    with world.database.transaction() as link:
        keys.take(link, [new_fire(idempotency_key="k")])
    world.change(resent, resent_as=keyed.id)
    assert world.start(delivery(keyed)) == world.start(delivery(resent)) == "revoke"


def test_a_locked_row_makes_a_copy_wait_rather_than_run(world):
    fire, impatient = world.add(), Guard(world.runtime, "w2", timeout=0.3)
    world.running(fire)
    with closing(impatient), world.database.transaction() as link:
        link.execute(tables.fires.update().values(copy=2))
        assert impatient.start(delivery(fire, 2)) == rules.BUSY
    assert world.start(delivery(fire, 2)) == "drop"


def test_a_full_pool_makes_a_copy_wait_rather_than_run(world):
    fire, impatient = world.add(), Guard(world.runtime, "w2", timeout=0.2)
    with closing(impatient), ExitStack() as taken:
        for _ in range(15):
            taken.enter_context(impatient.access.database.connect())
        assert impatient.start(delivery(fire)) == rules.BUSY


def test_a_store_without_tables_lets_tasks_run_and_a_missing_file_is_not_made(
    app, store_url, tmp_path
):
    app.conf.taskq_url = store_url
    with closing(Guard(Runtime.of(app), "w")) as guard:
        assert guard.start(delivery(new_fire())) == rules.UNRECORDED
        assert guard.start(delivery(new_fire(), copy=2, retries=1)) == rules.UNRECORDED
        for doubt in ({"copy": 2}, {"is_redelivered": True}):
            assert guard.start(delivery(new_fire(), **doubt)) == rules.BLIND
        assert guard.start(delivery(new_fire())._replace(doubt="behind")) == rules.BLIND
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("store_kind", ["postgresql", "mysql"])
def test_a_frozen_server_is_told_from_a_busy_one(app, migrated_url, proxy_to):
    proxy = proxy_to(migrated_url)
    with closing(World(app, proxy.url)) as world:
        fire, guard = world.add(), Guard(world.runtime, "w2", timeout=0.5)
        proxy.stall()
        assert (guard.start(delivery(fire)), guard.access.is_silent) == (rules.UNRECORDED, True)
        proxy.resume()
        assert guard.access.probe()


def test_a_chord_ends_with_its_body_and_each_member_runs_once(world):
    s = world.app.signature
    fire = world.add(chord([s("a"), s("b")], s("c")))
    first, second = world.tasks_of(fire), world.tasks_of(fire, copy=2)
    world.run(first["a"])
    assert world.start(second["a"]) == "drop"
    world.run(second["b"])
    world.clock.advance(minutes=10)
    assert (world.mark_lost(), world.state(fire)) == (0, "running")
    world.run(second["c"])
    assert (world.state(fire), world.start(first["c"])) == ("succeeded", "drop")
    with world.database.connect() as link:
        runs.delete_members(link, [fire.id])
        assert link.execute(select(func.count()).select_from(members)).scalar() == 0


def test_a_group_ends_when_all_have_however_they_race(world):
    fire = world.add(group(world.app.signature(f"t{n}") for n in range(9)))
    *others, last = world.tasks_of(fire).values()
    together = threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda attempt: (together.wait(), world.run(attempt)), others))
    world.guard.finish(others[0], SUCCEEDED)
    assert world.state(fire) == "running"
    world.run(last)
    assert world.state(fire) == "succeeded"


@pytest.mark.parametrize("ending", ["failed", "revoked", "expired"])
def test_a_canvas_ends_with_its_first_failure_and_its_siblings_still_run(world, ending):
    s = world.app.signature
    fire = world.add(group(s("a"), s("b")))
    tasks = world.tasks_of(fire)
    world.run(tasks["a"], Outcome(ending, "Boom"))
    world.run(tasks["b"])
    assert (world.state(fire), world.row(fire).error) == (ending, "Boom")


def test_a_canvas_is_lost_with_its_member_and_revived_by_the_redelivery(world):
    s = world.app.signature
    fire = world.add(chain(s("a"), s("b")))
    attempt = world.tasks_of(fire)["a"]
    assert world.start(attempt) == "run"
    world.clock.advance(hours=2)
    world.guard.renew([attempt])
    assert (world.mark_lost(), world.state(fire)) == (0, "running")
    world.clock.advance(seconds=31)
    assert (world.mark_lost(), world.state(fire)) == (1, "lost")
    for attempt in world.tasks_of(fire).values():
        world.run(attempt)
        assert world.mark_lost() == 0
    assert world.state(fire) == "succeeded"


def test_a_canvas_blocks_through_its_countdown_but_not_for_ever(world):
    s = world.app.signature
    fire = world.add(chain(s("a"), s("b", countdown=7200)))
    world.change(fire, actor="lonely")
    tasks = world.tasks_of(fire)
    world.run(tasks["a"])
    world.clock.advance(hours=2, minutes=59)
    assert (world.mark_lost(), world.blocks(fire)) == (0, True)
    world.clock.advance(minutes=2)
    assert (world.mark_lost(), world.blocks(fire)) == (0, False)
    rival = world.running(world.add("lonely"))
    assert world.start(tasks["b"]) == "wait"
    world.guard.finish(rival, SUCCEEDED)
    world.run(tasks["b"])
    assert world.state(fire) == "succeeded"


def test_inline_runs_retry_replace_and_know_their_fire(world):
    seen = []

    @world.app.task(name="child", shared=False)
    def child():
        seen.append(("child", current_fire()))

    @world.app.task(name="heir", shared=False)
    def heir():
        seen.append(("heir", current_fire().task_id))

    @world.app.task(name="flaky", bind=True, shared=False)
    def flaky(self):
        seen.append(("flaky", current_fire().slot))
        if not self.request.retries:
            raise self.retry(headers={"mine": 1})
        child.apply(headers=self.request.headers)
        return self.replace(heir.s())

    fire = world.add("flaky")
    for copy in (1, 2):
        run_inline(world.runtime, world.message(fire, copy))
    assert seen == [("flaky", SLOT), ("flaky", SLOT), ("child", None), ("heir", fire.task_id)]
    assert (world.state(fire), world.row(fire).retries) == ("succeeded", 1)


@pytest.mark.parametrize(
    ("raised", "state", "error"),
    [(None, "succeeded", None), (Ignore, "succeeded", None), (KeyError, "failed", "KeyError")],
)
def test_inline_runs_a_canvas(world, raised, state, error):
    totals = []

    @world.app.task(name="double", shared=False)
    def double(number):
        if raised and number == 2:
            raise raised
        return 2 * number

    @world.app.task(name="total", shared=False)
    def total(parts):
        totals.append(sum(parts))

    fire = world.add(double.s() | group(double.s(), double.s()) | total.s(), 1)
    run_inline(world.runtime, world.message(fire))
    assert (world.state(fire), world.row(fire).error) == (state, error)
    assert totals == ([] if raised else [8])
