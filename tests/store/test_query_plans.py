"""Cost follows what is due: no statement of a tick reads through a table."""

import pytest
from sqlalchemy import text

from celery_taskq_beat import CronScheduleSpec, OneOff, create_schedules, list_fires, schedule_many
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.testing import ManualBeat
from tests.support.manual import START, statements
from tests.support.plans import LARGE, STORED, scans


def test_a_tick_reads_no_large_table_through(app, migrated_url, store_kind):
    task = app.signature("remote")
    with ManualBeat(app, url=migrated_url, start=START) as beat:
        create_schedules(
            CronScheduleSpec(task, "@yearly", name=str(n), enabled=n % 2) for n in range(STORED)
        )
        schedule_many(OneOff(task, run_in=9999 * (n % 2)) for n in range(2 * STORED))
        beat.advance()
        create_schedules(
            CronScheduleSpec(task, 20, name=o, overlap=o) for o in ("skip", "cancel_other")
        )
        schedule_many([OneOff(task, run_in=20, idempotency_key="k")])
        database = Runtime.of(app).database
        with database.connect() as link:
            for table in LARGE if store_kind != "sqlite" else ():  # as servers do by themselves
                link.execute(text(f"ANALYZE {'TABLE' * (store_kind == 'mysql')} {table}"))
        with statements(app) as seen:
            assert len(beat.advance(61)) == 5
        reads = [each for each in seen if each[0].startswith(("SELECT", "UPDATE", "DELETE"))]
        assert len(reads) > 20
        with database.raw_connection() as connection:
            assert [each[0] for each in reads if scans(connection, *each)] == []
            assert scans(connection, "SELECT id FROM taskq_once WHERE error = 'none'", ())


@pytest.mark.parametrize("wanted", [{"actor": "common"}, {"state": "sent"}])
def test_sqlite_neither_sorts_many_fires_nor_scans_for_few(app, tmp_path, wanted):
    def listed(**filters):
        with statements(app) as seen:
            ids = [fire.id for fire in list_fires(app=app, **filters)]
        with Runtime.of(app).database.raw_connection() as connection:
            plans = [
                connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {statement}", parameters).all()
                for statement, parameters in seen
                if statement.startswith("SELECT")
            ]
        return ids, str(plans)

    with ManualBeat(app, url=f"sqlite:///{tmp_path}/store.db", start=START) as beat:
        schedule_many(OneOff(app.signature("common"), run_in=0) for _ in range(1100))
        beat.advance()
        ids, plans = listed(**wanted)
        assert len(ids) == 1100
        assert ids == listed()[0]
        assert "TEMP B-TREE" not in plans
        ids, plans = listed(**wanted | {"state": "lost"})
        assert ids == []
        assert "SCAN taskq_fires" not in plans
