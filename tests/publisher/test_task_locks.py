"""celery-singleton and celery-once take a lock in `apply_async`, which only a run frees."""

import time
from contextlib import closing
from datetime import timedelta

import celery_once.backends.redis
import celery_singleton.backends
import pytest
import redis
from celery import Task, chain
from celery.signals import before_task_publish
from celery_once import AlreadyQueued, QueueOnce
from celery_singleton import Singleton
from cryptography.fernet import Fernet
from kombu import Exchange, Queue

from celery_taskq_beat import (
    Actor,
    OneOff,
    create_schedule,
    list_fires,
    resend,
    schedule_many,
    schedule_once,
)
from celery_taskq_beat.api.maintenance import reseal
from celery_taskq_beat.beat.tick import Beat
from celery_taskq_beat.publisher import BrokerUnavailable, Publisher
from celery_taskq_beat.publisher.first_sends import FirstSends
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store.tables import fires
from celery_taskq_beat.testing import ManualClock
from tests.support import manual
from tests.support.brokers import ScratchBroker
from tests.support.marks import on_sqlite
from tests.support.servers import SERVERS
from tests.support.waiting import wait_until

KINDS = {
    "singleton": {"base": Singleton},
    "singleton that raises": {"base": Singleton, "raise_on_duplicate": True},
    "once": {"base": QueueOnce},
    "graceful once": {"base": QueueOnce, "once": {"graceful": True}},
}
each_kind = pytest.mark.parametrize("kind", KINDS)


class Died(BaseException):
    """Ends a beat with no tidying, as a kill does."""


@pytest.fixture(scope="module")
def server():
    with SERVERS["redis"]() as server:
        yield server


class Site:
    """Real beats on a manual clock, with the broker and the locks in one Redis."""

    def __init__(self, app, url, store_url):
        self.app, self.clock = app, ManualClock(manual.START)
        self.broker = ScratchBroker(url)
        self.locks = redis.Redis.from_url(f"{url.rsplit('/', 1)[0]}/5")
        locks_url = f"{url.rsplit('/', 1)[0]}/5"
        once = {"backend": "celery_once.backends.Redis", "settings": {"url": locks_url}}
        app.conf.update(self.broker.settings, result_expires=None)
        app.conf.update(singleton_backend_url=locks_url, ONCE=once)
        self._store_url = store_url
        self.restart()

    def restart(self):
        runtime = Runtime(self.app, url=self._store_url, clock=self.clock).install()
        publisher = Publisher(self.app, FirstSends(runtime, runtime.database))
        self.beat = Beat(runtime, runtime.database, publisher)

    def task(self, **options):
        def job(customer=None, *, added=None): ...

        return self.app.task(name="job", shared=False, lazy=False, **options)(job)

    def refuse_writes(self, refuse=True):
        self.locks.config_set("min-replicas-to-write", int(refuse))

    def run_for(self, seconds):
        for _ in range(seconds):
            self.beat.tick_or_raise()
            self.clock.advance(1)

    def work(self):
        """Runs what is queued, which frees locks as in a worker. Gives the messages."""
        messages = self.broker.drain()
        for message in messages:
            self.app.tasks[message.headers["task"]].apply(*message.payload[:2])
        return messages

    def close(self):
        self.refuse_writes(False)
        self.beat.close()
        self.locks.flushall()
        self.locks.close()


@pytest.fixture
def site(app, server, migrated_url, monkeypatch):
    # Both packages keep their first client for good.
    monkeypatch.setattr(celery_singleton.backends, "_backend", None)
    monkeypatch.setattr(celery_once.backends.redis, "redis", None)
    with closing(Site(app, server.url, migrated_url)) as site:
        yield site


@pytest.fixture
def in_mid_send():
    """Calls a function once, after an override has taken its lock and before the broker's turn."""
    pending = []

    def receiver(**_):
        if pending:
            pending.pop()()

    before_task_publish.connect(receiver)
    yield pending.append
    before_task_publish.disconnect(receiver)


def die():
    raise Died


def states():
    return [fire.state for fire in list_fires()][::-1]


def assert_runs_once(site, entry):
    assert site.locks.dbsize() == 1
    [message] = site.work()
    assert message.headers["id"] == entry.task_id
    assert message.payload[0] == ["acme"]
    assert (states(), site.locks.dbsize()) == (["sent"], 0)
    return message


@pytest.mark.parametrize(
    ("kind", "store_kind"),
    [*((kind, "sqlite") for kind in KINDS), ("once", "postgresql"), ("singleton", "mysql")],
)
def test_a_send_that_fails_after_the_lock_is_made_up(site, kind, in_mid_send):
    entry = schedule_once(site.task(**KINDS[kind]), "acme", run_in=0)
    in_mid_send(site.refuse_writes)
    with pytest.raises(BrokerUnavailable):
        site.run_for(1)
    site.refuse_writes(False)

    site.restart()
    site.run_for(12)

    assert assert_runs_once(site, entry).headers["taskq_copy"] == 2


@on_sqlite
@each_kind
def test_another_beat_sends_it_after_a_crash_with_the_lock_taken(site, kind, in_mid_send):
    class Adding(KINDS[kind]["base"]):
        def apply_async(self, args=None, kwargs=None, **options):
            return super().apply_async(args, {**kwargs, "added": 1}, **options)

    entry = schedule_once(site.task(**KINDS[kind] | {"base": Adding}), "acme", run_in=0)
    in_mid_send(die)
    with pytest.raises(Died):
        site.run_for(1)

    site.restart()
    site.run_for(12)

    assert assert_runs_once(site, entry).payload[1] == {"added": 1}


@on_sqlite
@pytest.mark.parametrize("fault", ["outage", "crash"])
def test_a_home_made_lock_loses_no_fire(site, fault, in_mid_send):
    class Locking(Task):
        def apply_async(self, *args, **options):
            return super().apply_async(*args, **options) if site.locks.setnx("job", 1) else None

        def after_return(self, *_):
            site.locks.delete("job")

    entry = schedule_once(site.task(base=Locking), "acme", run_in=0)
    in_mid_send(die if fault == "crash" else site.refuse_writes)
    with pytest.raises((Died, BrokerUnavailable)):
        site.run_for(1)
    site.refuse_writes(False)

    site.restart()
    site.run_for(12)

    assert_runs_once(site, entry)


@on_sqlite
@each_kind
def test_a_later_copy_takes_no_lock_that_nothing_would_free(site, kind):
    """Workers drop it as a duplicate, if the first has run."""
    schedule_once(site.task(**KINDS[kind]).s("acme").set(expires=5), run_in=0)
    site.run_for(1)
    [first] = site.work()
    manual.run_sql(site.app, fires.update().values(state="unsent", sender=None, sent_at=None))

    site.run_for(12)

    [second] = site.broker.drain()
    assert site.locks.dbsize() == 0
    assert second.headers.pop("expires") > first.headers.pop("expires")
    assert second.headers == first.headers | {"taskq_copy": 2}
    assert (second.body, second.delivery_info) == (first.body, first.delivery_info)


@pytest.mark.parametrize("store_kind", ["sqlite", "postgresql", "mysql"])
def test_what_an_override_made_is_encrypted_and_follows_a_new_key(site):
    old, new = Fernet.generate_key(), Fernet.generate_key()
    site.app.conf.taskq_encryption_keys = [old]
    site.restart()
    schedule_once(site.task(base=Singleton), "acme", run_in=0)
    site.run_for(1)
    site.app.conf.taskq_encryption_keys = [new, old]
    site.restart()

    reseal(app=site.app)

    [(stored,)] = manual.run_sql(site.app, fires.select().with_only_columns(fires.c.first_send))
    assert b"acme" in Fernet(new).decrypt(stored[2:])


@on_sqlite
@each_kind
def test_a_lock_that_another_holds_suppresses_the_fire(site, kind, caplog):
    job = site.task(**KINDS[kind])
    job.delay("acme")
    schedule_once(job, "acme", run_in=0, idempotency_key="bill")

    site.run_for(12)

    [fire] = list_fires()
    assert (fire.state, fire.copy, fire.sent_at) == ("suppressed", 1, None)
    assert fire.error.startswith("The task's apply_async sent nothing")
    assert len(manual.events(caplog, "cron fire suppressed")) == 1
    assert (site.locks.dbsize(), len(site.work())) == (1, 1)

    resend(fire.id)
    site.run_for(1)
    assert (states(), len(site.work())) == (["suppressed", "sent"], 1)


@on_sqlite
@each_kind
def test_fires_wait_for_the_lock_server_and_then_respect_the_lock(site, kind):
    class Unlucky(KINDS[kind]["base"]):
        is_down = True

        def apply_async(self, *args, **options):
            site.refuse_writes(self.is_down)
            try:
                return super().apply_async(*args, **options)
            finally:
                site.refuse_writes(False)

    job = site.task(**KINDS[kind] | {"base": Unlucky})
    for _ in range(2):
        schedule_once(job, "acme", run_in=0)
    site.run_for(2)
    assert states() == ["unsent", "unsent"]

    Unlucky.is_down = False
    site.run_for(12)

    assert (sorted(states()), len(site.work())) == (["sent", "suppressed"], 1)


@on_sqlite
@each_kind
@pytest.mark.parametrize("refused_by", ["the broker", "Celery"])
def test_a_fire_that_can_never_be_sent_frees_its_lock(site, kind, refused_by):
    options = {"compression": "unheard of"}
    if refused_by == "the broker":
        queue = Queue(site.broker.queue(), Exchange("topics", "topic"), "this")
        options = {"queue": queue, "routing_key": "that"}
    schedule_once(site.task(**KINDS[kind]).s("acme").set(**options), run_in=0)

    site.run_for(1)

    assert (states(), site.locks.dbsize()) == (["failed"], 0)


@on_sqlite
@pytest.mark.parametrize("kind", ["singleton", "once"])
def test_a_canvas_that_starts_with_a_locked_task(site, kind, in_mid_send):
    job = site.task(**KINDS[kind])
    schedule_once(chain(job.si("acme"), job.si("next")), run_in=0)
    in_mid_send(site.refuse_writes)
    with pytest.raises(BrokerUnavailable):
        site.run_for(1)
    site.refuse_writes(False)

    site.restart()
    site.run_for(12)

    assert [message.payload[0] for message in site.work()] == [["acme"]]
    assert (states(), site.locks.dbsize()) == (["sent"], 0)


@on_sqlite
def test_a_burst_of_locked_tasks_shares_its_writes(site):
    job = site.task(base=Singleton)
    for number in range(150):
        create_schedule(job, timedelta(minutes=1), name=f"n{number}", args=[number])
    site.clock.advance(60)

    with manual.statements(site.app) as seen:
        site.run_for(3)

    assert states() == ["sent"] * 150
    assert len(seen) < 150


@on_sqlite
def test_callers_are_told_of_a_lock(site, migrated_url):
    class Both(Actor, QueueOnce): ...

    site.app.conf.taskq_url = migrated_url
    Runtime(site.app).install()
    job = site.task(base=Both)
    job.delay("acme")

    with pytest.raises(AlreadyQueued):
        job.delay("acme")
    assert create_schedule(job, 60, args=["acme"]).run_now().state == "suppressed"

    assert states() == ["sent", "suppressed", "suppressed"]


@on_sqlite
@pytest.mark.parametrize("kind", ["singleton", "once"])
def test_a_purged_fire_is_resent_under_the_lock_that_it_holds(site, kind):
    entry = schedule_once(site.task(**KINDS[kind]), "acme", run_in=0)
    site.run_for(1)
    site.broker.purge()

    resend(next(list_fires()).id)
    site.run_for(1)

    assert assert_runs_once(site, entry).headers["taskq_copy"] == 2


SOURCE = """
import redis
from celery.signals import before_task_publish
from celery_once import QueueOnce
from celery_singleton import Singleton

@app.task(name="often", base=Singleton)
def often():
    record()

@app.task(name="single", base=QueueOnce)
def single():
    record()

app.conf.beat_schedule = {"often": {"task": "often", "schedule": 0.5}}
struck = set()

@before_task_publish.connect
def refuse_writes_once(sender, **_):
    if sender not in struck:
        struck.add(sender)
        redis.Redis.from_url(app.conf.broker_url).config_set("min-replicas-to-write", 1)
        record("struck", name=sender)
"""


@on_sqlite
def test_real_processes_go_on_after_redis_refused_writes(project, app, own_server, migrated_url):
    url = own_server("redis").url
    once = {"backend": "celery_once.backends.Redis", "settings": {"url": url}}
    app.conf.taskq_url = migrated_url
    project.write(SOURCE, broker_url=url, taskq_url=migrated_url, ONCE=once)
    beat = project.beat()

    def mend(name):
        project.wait_for_runs(1, "struck", name=name)
        time.sleep(1)  # the length of the outage
        with redis.Redis.from_url(url) as client:
            client.config_set("min-replicas-to-write", 0)

    mend("often")
    schedule_once(app.signature("single"), run_in=0)
    mend("single")
    project.worker()

    project.wait_for_runs(3, task="often")
    wait_until(lambda: any(list_fires("single", state="succeeded")), "the one-off to end")
    assert len(project.runs(task="single")) == 1
    assert "is unavailable" in beat.log
    assert not any(list_fires(state="failed"))


CRASHING = """
import os, signal
from celery.signals import before_task_publish
from celery_once import QueueOnce
from celery_singleton import Singleton

@app.task(name="singleton", base=Singleton)
def singleton(case):
    record()

@app.task(name="once", base=QueueOnce)
def once(case):
    record()

@before_task_publish.connect
def crash(sender, body, **_):
    if os.environ.get("CRASHES") and (sender, *body[0]) == ("once", "crash"):
        os.kill(os.getpid(), signal.SIGKILL)
"""


@on_sqlite
def test_real_processes_outlive_a_killed_beat_and_an_emptied_broker(
    project, app, own_server, migrated_url
):
    url = own_server("redis").url
    locks_url = f"{url.removesuffix('/0')}/5"
    once = {"backend": "celery_once.backends.Redis", "settings": {"url": locks_url}}
    app.conf.taskq_url = migrated_url
    project.write(
        CRASHING, broker_url=url, taskq_url=migrated_url, ONCE=once, singleton_backend_url=locks_url
    )

    def schedule(case):
        calls = (app.signature(name, [case]) for name in ("singleton", "once"))
        schedule_many(OneOff(call, run_in=0) for call in calls)

    project.worker().terminate()  # Beat sends again only where guarded workers have served.
    first = project.beat(env={"CRASHES": "1"})
    schedule("lost")
    wait_until(lambda: states() == ["sent"] * 2, "the first two to be sent")
    schedule("crash")
    first.wait()
    with redis.Redis.from_url(url) as broker, redis.Redis.from_url(locks_url) as locks:
        broker.flushdb()
        assert locks.dbsize() == 4
        project.worker()
        project.beat()

        wait_until(lambda: states() == ["succeeded"] * 4, "all to run", timeout=100)
        wait_until(lambda: locks.dbsize() == 0, "the locks to be freed")
    assert len(project.runs()) == 4
