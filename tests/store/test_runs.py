"""The guard's decisions on every database, with no worker and a manual clock."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import timedelta, timezone
from itertools import count, product

import pytest
from celery import Task, chain, chord, group
from celery.exceptions import Ignore
from sqlalchemy import event, func, select
from sqlalchemy.exc import OperationalError

from celery_taskq_beat import InternalError
from celery_taskq_beat.fires import canvas
from celery_taskq_beat.model import FireState
from celery_taskq_beat.model.headers import headers_of
from celery_taskq_beat.rules import starting as rules
from celery_taskq_beat.rules.attempts import Outcome, Submission, attempt_of
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import blocking, consumers, keys, runs, tables
from celery_taskq_beat.store.tables import members
from celery_taskq_beat.testing import ManualClock
from celery_taskq_beat.worker.current_fire import current_fire
from celery_taskq_beat.worker.guard import Guard
from celery_taskq_beat.worker.inline import run_inline
from celery_taskq_beat.worker.keeper import Keeper, Ticket
from tests.support.fires import SLOT, Outbox, delivery, new_fire
from tests.support.marks import on_postgresql, on_servers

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
            is_blocking = blocking.blocking(link, self.runtime.settings.pending_timeout)
            return (
                fire.id
                in link.execute(select(tables.fires.c.id).where(is_blocking)).scalars().all()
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
    event.listen(guard.database.engine, "before_cursor_execute", lambda *a: seen.append(a[2]))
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
    world.run(delivery(fire, retries=1))
    row = world.row(fire)
    assert (row.state, row.retries, row.started_at, row.error) == ("succeeded", 1, SLOT, None)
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


def test_the_keeper_renews_all_long_runs_in_two_statements_and_short_ones_in_none(world):
    keeper, fires = Keeper(world.guard), [world.add() for _ in range(20)]
    for fire in fires:
        granted(keeper, delivery(fire))
    seen = statements_of(world.guard)
    keeper.step()
    assert not seen
    world.clock.advance(seconds=20)
    keeper.step()
    assert len(seen) == 2
    world.clock.advance(seconds=20)
    assert world.mark_lost() == 0


@on_servers
def test_a_locked_run_stops_neither_other_leases_nor_claims(world):
    keeper, (locked, other, new) = Keeper(world.guard), [world.add() for _ in range(3)]
    granted(keeper, attempt := delivery(locked))
    granted(keeper, delivery(other))
    world.clock.advance(seconds=20)
    with world.database.transaction() as link:
        runs.examine(link, attempt)
        granted(keeper, delivery(new))
    assert world.row(other).seen_at == world.clock.now()


def ask(keeper, attempt):
    answers = []
    keeper.submit(Ticket(Submission(attempt), answers.append))
    return answers


def granted(keeper, attempt):
    answers = ask(keeper, attempt)
    keeper.step()
    assert answers == [rules.RUN]
    return attempt


@contextmanager
def failing(guard, error, when="before_cursor_execute", only=""):
    def fail(_connection, _cursor, _statement, parameters, *_):
        if only in str(parameters):
            raise error

    event.listen(guard.database.engine, when, fail)
    yield
    event.remove(guard.database.engine, when, fail)


OUTAGE = OperationalError(None, None, OSError("refused"))


def test_a_batch_of_claims_and_outcomes_is_one_statement(world):
    ending, starting = [world.add() for _ in range(3)], [world.add() for _ in range(5)]
    outcomes = [SUCCEEDED, Outcome("failed", "Böom 'a' \"b\" \\ 💥"), Outcome("revoked", "null")]
    submissions = [
        *map(Submission, map(world.running, ending), outcomes),
        *map(Submission, map(delivery, starting)),
    ]
    seen = statements_of(world.guard)
    assert (dict(world.guard.settle(submissions)), len(seen)) == (
        dict.fromkeys(submissions, rules.RUN),
        1,
    )
    assert [(row.state, row.error) for row in map(world.row, ending)] == [o[:2] for o in outcomes]
    assert {(row.state, row.finished_at) for row in map(world.row, starting)} == {("running", None)}


def test_a_batch_may_hold_copies_and_strangers(world):
    fire, other = world.add(), world.add()
    claims = [*(delivery(fire, copy) for copy in (2, 1, 2)), delivery(other), delivery(new_fire())]
    verdicts = dict(world.guard.settle([Submission(claim) for claim in claims]))
    assert [verdicts[Submission(claim)] for claim in claims] == [
        rules.RUN, rules.DUPLICATE, rules.ALIVE, rules.RUN, rules.UNRECORDED
    ]  # fmt: skip


def is_started_by_the_batch(world, attempt):
    """Checks too that the rule would have started it."""
    timeout = world.runtime.settings.pending_timeout
    with world.database.transaction() as link:
        case = runs.examine(link, attempt)
        if is_started := bool(runs.apply(link, [Submission(attempt)], "w", timeout)):
            assert rules.judge(attempt, case, rules.safely_within(timeout)) == rules.RUN
    return is_started


def test_the_batch_starts_only_what_the_rule_would(world):
    fire, started = world.add(), 0
    names = ("state", "late", "winning_copy", "ends_reached", "seen_at")
    times = (SLOT, SLOT - timedelta(minutes=59))
    for values in product(FireState, (False, True), (None, 1), (None, 0), times):
        world.change(fire, attempt=None, **dict(zip(names, values, strict=True)))
        started += is_started_by_the_batch(world, delivery(fire))
    assert started == 3


def test_the_batch_starts_only_the_retries_that_the_rule_would(world):
    fire, started = world.add(), 0
    names = ("state", "late", "winning_copy", "retries", "seen_at", "attempt")
    overdue, attempt = SLOT - timedelta(minutes=59), delivery(fire, retries=1)
    usual = ("retrying", False, 1, 1, SLOT, "earlier")
    others = (FireState, [True], (None, 2), (0, 2), [overdue], [attempt.token])
    changes = [{name: value} for name, of in zip(names, others, strict=True) for value in of]
    for change in changes:
        world.change(fire, **dict(zip(names, usual, strict=True)) | change)
        started += is_started_by_the_batch(world, attempt)
    assert started == 1


def test_a_retry_is_recorded_and_claimed_in_one_statement_each(world):
    attempt = world.running(fire := world.add())
    resume_at = (SLOT + timedelta(seconds=90.5)).astimezone(timezone(timedelta(hours=9)))
    seen = statements_of(world.guard)

    world.guard.finish(attempt, Outcome("retrying", "Busy", resume_at))
    row, count = world.row(fire), len(seen)
    assert (row.state, row.retries, row.error, count) == ("retrying", 1, "Busy", 1)
    assert (row.seen_at, row.finished_at) == (resume_at, None)

    seen.clear()
    world.running(fire, retries=1)
    count, row = len(seen), world.row(fire)
    assert (row.state, row.retries, row.error, row.seen_at, count) == ("running", 1, None, SLOT, 1)


@on_postgresql
@pytest.mark.each_driver
def test_a_full_prepared_batch_stores_short_errors_as_they_are(world):
    error = "'); --$do$ %s %(x)s $1 é \"" + "\\" * 33
    reports = [Submission(delivery(world.add()), Outcome("failed", error)) for _ in range(100)]
    assert all(map(runs.fits_prepared, reports))
    assert not runs.fits_prepared(Submission(reports[0].attempt, Outcome("failed", error + "..")))
    list(world.guard.settle([Submission(each.attempt) for each in reports]))

    guard = Guard(Runtime(world.app), "w", timeout=20)  # on the server's clock
    with closing(guard), closing(guard.nonblocking_batch()) as statement:
        statement.connect()
        assert len(statement.run(runs.batch_values(reports, "w"))) == 100
    with world.database.connect() as link:
        assert {row.error for row in link.execute(tables.fires.select())} == {error}


@pytest.mark.parametrize("is_reported_first", [True, False])
def test_a_retrys_claim_that_was_given_up_on_cannot_land_afterwards(world, is_reported_first):
    first = world.running(fire := world.add())
    delayed = delivery(fire, retries=1)
    reports = [(first, Outcome("retrying")), (delayed, Outcome("unused"))]
    for report in reports if is_reported_first else reversed(reports):
        world.guard.finish(*report)
    with world.database.connect() as link:
        assert not runs.apply(link, [Submission(delayed)], "w1", timedelta(hours=1))
    world.running(fire, retries=1)


def test_in_an_outage_claims_wait_and_outcomes_are_kept(world):
    keeper, ended, waiting = Keeper(world.guard), world.add(), world.add()
    recorded = []
    outcome = Submission(granted(keeper, delivery(ended)), SUCCEEDED)
    keeper.submit(Ticket(outcome, recorded.append, is_report=True))
    with failing(world.guard, OUTAGE):
        answers = ask(keeper, delivery(waiting))
        keeper.step()
        assert answers == ask(keeper, delivery(waiting)) == [rules.UNANSWERED]
        world.clock.advance(minutes=5)
        keeper.step()
    assert (world.mark_lost(), recorded) == (1, [])
    keeper.step()
    assert (world.state(ended), world.row(ended).finished_at) == ("succeeded", SLOT)
    assert recorded == [rules.RUN]
    granted(keeper, delivery(waiting))


def test_a_claim_that_landed_unheard_is_given_back(world):
    keeper, fire = Keeper(world.guard), world.add()
    before = world.row(fire)
    with failing(world.guard, OUTAGE, "after_cursor_execute"):
        answers = ask(keeper, delivery(fire))
        keeper.step()
    assert answers == [rules.UNANSWERED]
    keeper.step()
    assert world.row(fire) == before
    granted(keeper, delivery(fire, copy=2))


@pytest.mark.parametrize("meanwhile", ["renewed", "taken for lost"])
def test_a_claim_that_is_given_back_late_leaves_the_fire_unstarted(world, meanwhile):
    fire = world.add()
    attempt = world.running(fire)
    world.clock.advance(60)
    if meanwhile == "renewed":
        world.guard.renew([attempt])
    else:
        assert world.mark_lost() == 1

    world.guard.finish(attempt, Outcome("unused"))

    assert (world.state(fire), world.row(fire).started_at) == ("sent", None)
    assert world.start(delivery(fire, copy=2)) == "run"


def test_a_claim_that_was_given_up_on_cannot_land_afterwards(world):
    keeper, fire = Keeper(world.guard), world.add()
    with failing(world.guard, OUTAGE):
        ask(keeper, delayed := delivery(fire))
        keeper.step()
    keeper.step()
    with world.database.connect() as link:
        assert not runs.apply(link, [Submission(delayed)], "w1", timedelta(hours=1))
    granted(keeper, delivery(fire))


@on_servers
def test_a_locked_fire_does_not_hold_up_the_note_of_what_a_worker_holds(world):
    locked, other = world.add(), world.add()
    with world.database.transaction() as locker, world.guard.database.connect() as link:
        runs.examine(locker, delivery(locked))
        assert consumers.note_held(link, "me", [locked.id, other.id], []) == {other.id}
    assert (world.row(locked).held_by, world.row(other).held_by) == (None, "me")


def test_a_fault_in_our_own_sql_stops_one_fire_and_is_no_outage(world, caplog):
    keeper, unlucky, other = Keeper(world.guard), world.add(), world.add()
    with failing(world.guard, InternalError("wrong"), only=unlucky.id):
        answers = [ask(keeper, delivery(fire)) for fire in (unlucky, other)]
        keeper.step()
    assert (answers, keeper.is_down) == ([[rules.UNANSWERED], [rules.RUN]], False)
    assert "InternalError" in caplog.text


def test_a_wary_redelivery_does_not_trust_a_lapsed_lease(world):
    fire, died = world.add(), world.add()
    world.running(fire)
    world.run(delivery(died), Outcome("lost"))
    world.clock.advance(minutes=5)
    for _ in range(2):
        assert world.start(delivery(fire)._replace(is_wary=True)) == "wait"
        world.mark_lost()
    assert (
        world.start(delivery(died)._replace(is_wary=True)) == world.start(delivery(fire)) == "run"
    )


def test_without_acks_late_a_run_that_was_cut_off_does_not_start_again(world):
    fire = world.add()
    world.running(fire)
    world.clock.advance(minutes=5)
    for _ in range(2):
        assert world.start(delivery(fire)._replace(may_restart=False)) == "drop"
        world.mark_lost()
    assert world.state(fire) == "lost"


def test_a_broadcast_runs_once_in_each_queue_and_so_does_its_retry(world):
    fire = world.add()

    def offer(queue, ending="succeeded", **which):
        attempt = delivery(fire, **which).anew(queue)
        verdict = world.guard.start(attempt)
        if verdict.action == "run":
            world.guard.finish(verdict.aside or attempt, Outcome(ending))
        return verdict.action

    assert [offer("a", "retrying"), offer("b", "failed"), offer("a")] == ["run", "run", "drop"]
    assert (offer("c", copy=2), world.state(fire)) == ("drop", "retrying")
    assert [offer(queue, retries=1) for queue in "caabc"] == ["run", "run", "drop", "run", "drop"]
    assert [offer(queue) for queue in "abcc"] == ["drop", "drop", "run", "drop"]
    assert world.state(fire) == "succeeded"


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
        blocking.revoke(link, [fire.id])
    assert [world.start(delivery(fire, copy)) for copy in (1, 2, 1)] == ["revoke", "drop", "drop"]
    assert "cancel_other" in world.row(fire).error


@pytest.mark.parametrize(
    ("actor", "source", "overlap"),
    [
        ("note", "schedule", "skip"),
        ("note", "schedule", "cancel_other"),
        ("note", "schedule", "buffer_one"),
        ("note", "manual", "skip"),
        ("lonely", "schedule", "allow"),
        ("lonely", "once", None),
    ],
)
@pytest.mark.parametrize("history", ["unstarted", "retrying", "lost"])
def test_what_turns_up_late_waits_only_for_what_has_started(world, history, actor, source, overlap):
    fields = {"source": source, "schedule_id": overlap and world.schedule(overlap)}
    late = world.add(actor, **fields)
    if history != "unstarted":
        world.run(delivery(late), Outcome(history))
    retries = int(history == "retrying")
    world.clock.advance(minutes=61)
    assert not world.blocks(late)
    rival, behind = world.running(world.add(actor, **fields)), world.add(actor, **fields)

    assert (world.start(delivery(late, retries=retries)), world.blocks(late)) == ("wait", True)
    world.guard.finish(rival, SUCCEEDED)
    attempt = world.running(late, retries=retries)
    assert world.start(delivery(behind)) == "wait"
    world.guard.finish(attempt, SUCCEEDED)
    world.running(behind)


def test_a_late_slot_that_may_overlap_runs_at_once(world):
    fields = {"source": "schedule", "schedule_id": world.schedule("allow")}
    late = world.add(**fields)
    world.clock.advance(hours=2)
    world.running(world.add(**fields))
    world.running(late)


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


@on_servers  # On SQLite, the rival's end would wait for the late fire's transaction.
def test_a_late_fire_does_not_read_as_started_before_its_rival_ended(world, monkeypatch):
    late = world.add("lonely")
    world.clock.advance(hours=2)
    rival = world.add("lonely")
    attempt, has_started = world.running(rival), blocking.has_started

    def after_the_rivals_end(*args):
        world.clock.advance(seconds=1)
        world.guard.finish(attempt, SUCCEEDED)
        return has_started(*args)

    monkeypatch.setattr(blocking, "has_started", after_the_rivals_end)
    world.running(late)
    assert world.row(late).started_at == world.row(rival).finished_at == world.clock.now()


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
        assert impatient.start(delivery(fire, 2)) == rules.UNANSWERED
    assert world.start(delivery(fire, 2)) == "drop"


def test_fires_wait_for_a_store_without_tables_and_a_missing_file_is_not_made(
    app, store_url, tmp_path
):
    app.conf.taskq_url = store_url
    with closing(Guard(Runtime.of(app), "w")) as guard:
        assert guard.start(delivery(new_fire())) == rules.UNANSWERED
    app.conf.taskq_guard = False
    with closing(Guard(Runtime.of(app), "w")) as guard:
        assert guard.start(delivery(new_fire())) == rules.UNRECORDED
    assert not list(tmp_path.iterdir())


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
