"""Run by Django's own test runner, from `test_django.py`."""

import logging
import sqlite3
import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta
from unittest import skipIf, skipUnless

import celery
from django.conf import settings
from django.db import DatabaseError, connection, connections, transaction
from django.test import TestCase, TransactionTestCase
from django.test.utils import CaptureQueriesContext

import celery_taskq_beat as taskq
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.testing import ManualBeat
from shop import app
from shop.models import Order

NOTE = "shop.tasks.note"
# Both are 01:30 in New York, where the clocks go back that night.
TWICE = [datetime(2037, 11, 1, hour, 30, 0, 123456, tzinfo=UTC) for hour in (5, 6)]
ON = {"connection": connection}
IN_MEMORY = connection.vendor == "sqlite" and not connection.settings_dict["TEST"]["NAME"]

factory_connections = []


def count_orders():
    count = Order.objects.count()
    factory_connections.append(connections["default"])
    return {"orders": count}


def keys(**on):
    return [entry.run_key for entry in taskq.list_scheduled(**on)]


def manual_beat(**options):
    return ManualBeat(app, url=settings.CELERY_TASKQ_URL.render_as_string(False), **options)


class InsideTestCase(TestCase):
    def test_values_come_back_as_they_were_given(self):
        odd = "Ünï 🕘 100% %s ?'\\"
        taskq.schedule_many(
            [taskq.OneOff(NOTE, run_at=at, run_key=f"{odd}{at.hour}") for at in TWICE], **ON
        )
        assert [entry.run_at for entry in taskq.list_scheduled(**ON)] == TWICE
        assert keys(before=TWICE[1], **ON) == [f"{odd}5"]
        assert taskq.schedule_once(NOTE, run_at=TWICE[0], run_key=f"{odd}5", **ON).replaced
        assert not taskq.schedule_once(NOTE, run_at=TWICE[0], run_key="new", **ON).replaced
        payload = {"text": odd, "bytes": bytes(range(256))}
        taskq.create_schedule(
            NOTE, 3600, name=odd, start_at=TWICE[1], static_payload=payload, tags=["a"], **ON
        )
        [found] = taskq.list_schedules(tag="a", **ON)
        assert (found.name, found.start_at, found.static_payload) == (odd, TWICE[1], payload)
        assert abs(found.created_at - datetime.now(UTC)) < timedelta(minutes=5)

    def test_every_change_to_a_schedule(self):
        handle = taskq.create_schedule(NOTE, "0 9 * * *", timezone="UTC", **ON)
        handle.disable(**ON).enable(**ON).update("0 10 * * *", **ON)
        assert handle.skip_next(**ON).hour == 10
        assert [handle.run_now(**ON).id] == [fire.id for fire in handle.history(**ON)]
        handle.delete(**ON)
        assert list(taskq.list_schedules(**ON)) == []

    def test_a_refusal_leaves_the_transaction_usable(self):
        taskq.create_schedule(NOTE, 60, **ON)
        with self.assertRaises(taskq.ScheduleExists):
            taskq.create_schedule(NOTE, 60, **ON)
        Order.objects.create()
        assert taskq.get_schedule(NOTE, **ON).state == "enabled"

    def test_arguments_stay_out_of_the_query_log(self):
        logger = logging.getLogger("django.db.backends")
        with self.assertLogs(logger, "DEBUG") as logs, CaptureQueriesContext(connection) as seen:
            taskq.schedule_once(NOTE, "hunter2", run_in=60, **ON)
            Order.objects.count()
        shown = f"{logs.output}{seen.captured_queries}".lower()
        assert "hunter2" not in shown and b"hunter2".hex() not in shown

    def test_settings_follow_the_namespace(self):
        assert Runtime.of(app).settings.auto_disable_threshold == 7


class WithRealTransactions(TransactionTestCase):
    def setUp(self):
        assert keys(**ON) == keys() == [] and not list(taskq.list_fires()), "left by another test"

    def test_atomic_covers_schedules_and_one_offs(self):
        with self.assertRaises(ZeroDivisionError), transaction.atomic():
            Order.objects.create()
            taskq.schedule_once(NOTE, run_in=60, **ON)
            taskq.create_schedule(NOTE, 60, **ON)
            raise ZeroDivisionError
        assert (Order.objects.count(), keys(**ON), list(taskq.list_schedules(**ON))) == (0, [], [])

        with transaction.atomic():
            Order.objects.create()
            taskq.schedule_once(NOTE, run_in=60, run_key="kept", **ON)
            with transaction.atomic():
                taskq.schedule_once(NOTE, run_in=60, run_key="undone", **ON)
                transaction.set_rollback(True)
            assert keys() == []
        assert (Order.objects.count(), keys(**ON)) == (1, ["kept"])
        assert IN_MEMORY or keys() == ["kept"]

    def test_outside_atomic_a_call_is_all_or_nothing(self):
        one_offs = [taskq.OneOff(NOTE, run_in=60, run_key=f"k{n}") for n in range(1500)]
        writes = []

        def fail_the_second_write(execute, sql, *more):
            writes.extend([sql] if sql.startswith("INSERT") else [])
            return execute("SELECT * FROM nowhere" if len(writes) == 2 else sql, *more)

        with self.assertRaises(DatabaseError), connection.execute_wrapper(fail_the_second_write):
            taskq.schedule_many(one_offs, **ON)
        assert keys(**ON) == []
        taskq.schedule_many(one_offs, **ON)
        assert len(keys(**ON if IN_MEMORY else {})) == 1500

    def test_the_connection_is_left_as_it_was(self):
        order = Order.objects.create()
        before = connection.connection, connection.get_autocommit(), order.placed_at
        taskq.create_schedule(NOTE, 60, **ON)
        order.refresh_from_db()
        assert (connection.connection, connection.get_autocommit(), order.placed_at) == before
        assert not connection.in_atomic_block
        connection.close()
        assert taskq.get_schedule(NOTE, **ON).expression

    @skipIf(IN_MEMORY, "needs a second connection")
    def test_a_connection_that_atomic_would_not_cover_is_refused(self):
        with closing(connection.copy()) as other, self.assertRaisesRegex(ValueError, "atomic"):
            taskq.cancel_scheduled("k", connection=other)

    @skipUnless(connection.vendor == "sqlite" and not IN_MEMORY, "is about SQLite's one lock")
    def test_a_call_waits_for_another_writer(self):
        file = connection.settings_dict["NAME"]
        with closing(sqlite3.connect(file, check_same_thread=False)) as rival:
            rival.execute("BEGIN IMMEDIATE")
            threading.Timer(0.3, rival.rollback).start()
            taskq.schedule_once(NOTE, run_in=60, run_key="k", idempotency_key="read first", **ON)
        assert keys() == ["k"]

    @skipIf(celery.VERSION[:2] < (5, 4), "Celery has delay_on_commit from 5.4")
    def test_an_actor_keeps_delay_on_commit(self):
        app.loader.import_default_modules()
        task = app.tasks["shop.tasks.only_one"]
        with transaction.atomic():
            task.delay_on_commit()
            assert list(taskq.list_fires()) == []
        assert [fire.state for fire in taskq.list_fires()] == ["sent"]
        with self.assertRaises(taskq.SingletonCollision):
            task.delay()

    @skipIf(IN_MEMORY, "needs a second connection")
    def test_beat_fires_what_was_declared_and_what_was_committed(self):
        with manual_beat(start=TWICE[0]) as beat:
            with transaction.atomic():
                taskq.schedule_once(NOTE, 7, run_at=TWICE[1], run_key="k", **ON)
            fired = beat.advance_to(TWICE[1])
            assert [(each.args, each.slot) for each in fired if each.run_key] == [([7], TWICE[1])]
            assert taskq.get_schedule("shop.tasks.nightly", "declared").owner == "code"

    @skipIf(IN_MEMORY, "is never closed")
    def test_a_factorys_connection_is_recycled(self):
        Order.objects.create()
        with manual_beat() as beat:
            taskq.create_schedule(NOTE, 60, name="f", payload_factory=count_orders)
            fired = beat.advance(seconds=121)
        assert [each.kwargs for each in fired if each.name == "f"] == [{"orders": 1}] * 2
        assert [used.connection for used in factory_connections] == [None, None]
