"""Run by pytest-django, in a process of its own."""

import asyncio

import pytest
from django.db import connection, transaction

from celery_taskq_beat import (
    ConfigurationError,
    aio,
    create_schedule,
    list_fires,
    list_scheduled,
    schedule_once,
)
from shop.models import Order
from shop.tasks import note

both_kinds = pytest.mark.parametrize(
    "kind",
    [pytest.param(each, marks=pytest.mark.django_db(transaction=each)) for each in (False, True)],
)


def place_order(label, *, is_paid=True):
    with transaction.atomic():
        Order.objects.create()
        schedule_once(note, label, run_in=60, connection=connection)
        transaction.set_rollback(not is_paid)


def pending(slot):
    return {"pending": len(list(list_scheduled()))}


def notes(fired):
    return [task for task in fired if task.actor == note.name]


@both_kinds
@pytest.mark.parametrize("_again", range(2))
def test_what_commits_fires_and_no_test_sees_another(taskq_beat, kind, _again):
    assert not any(list_fires())
    place_order("paid")
    place_order("declined", is_paid=False)
    assert notes(taskq_beat.advance(59)) == []
    (fired,) = notes(taskq_beat.advance(1))
    assert fired.args == ["paid"]
    taskq_beat.run(fired)
    assert [fire.state for fire in list_fires(note)] == ["succeeded"]
    assert Order.objects.count() == 1


@both_kinds
def test_other_threads_reach_the_same_store(taskq_beat, kind):
    asyncio.run(aio.schedule_once(note, run_in=600))
    create_schedule(note, 60, payload_factory=pending, connection=connection)
    assert [task.kwargs for task in notes(taskq_beat.advance(60))] == [{"pending": 1}]


def test_the_order_of_fixtures_does_not_matter(taskq_beat, db):
    place_order("paid")
    assert len(notes(taskq_beat.advance(60))) == 1


def test_with_no_database_the_store_is_a_scratch_one(taskq_beat):
    schedule_once(note, run_in=60)
    assert len(notes(taskq_beat.advance(60))) == 1


@pytest.mark.django_db
@pytest.mark.parametrize("taskq_connection", [None])
def test_a_scratch_store_refuses_the_call(taskq_beat, taskq_connection):
    with pytest.raises(ConfigurationError, match="django_db"):
        place_order("paid")
