from datetime import UTC, datetime
from itertools import islice
from uuid import UUID

from celery_taskq_beat.model.ids import fire_ids


def test_the_ids_of_one_instant_sort_in_the_order_they_were_made():
    ids = list(islice(fire_ids(datetime(2027, 3, 1, tzinfo=UTC)), 40_000))
    assert ids == sorted(set(ids))
    assert {UUID(each).version for each in ids} == {7}
