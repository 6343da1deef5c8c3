"""Has an installed release fill a store, and prints its rows with what that release fired next.

python tests/store/released/record.py > tests/store/released/REVISION.json
"""

import json
import sys
from datetime import datetime

from celery import Celery
from celery.schedules import crontab
from sqlalchemy import select

from celery_taskq_beat import create_schedule, schedule_once
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import tables
from celery_taskq_beat.testing import ManualBeat

START, UPGRADE, END = "2027-03-26T00:00:00Z", "2027-03-27T09:30:00Z", "2027-03-29T12:00:00Z"
BERLIN = {"timezone": "Europe/Berlin"}
TABLES = ("schedules", "once", "skips", "backfills")


def note(*_args):
    return None


def prepare(app):
    app.task(name="note", shared=False)(note)
    app.conf.result_expires = None
    app.conf.beat_schedule = {
        "declared": {"task": "note", "schedule": crontab(hour=9, minute=0)},
        "declared interval": {"task": "note", "schedule": 50_000},
    }


def fill(beat):
    def create(name, when, **options):
        return create_schedule("note", when, name=name, args=[name], **options)

    create("backlog", "0 */4 * * *", catch_up_window="1d")
    create("gap", "30 2 * * *", **BERLIN)
    create("hashed", "H H * * *", jitter=600, **BERLIN)
    create("rule", "FREQ=DAILY;INTERVAL=2;BYHOUR=9", timezone="America/New_York")
    create("interval", "17h", exclude=["2027-03-28"])
    create("finished", "0 1 * * *", max_runs=1)
    skipped, disabled = create("skipped", "0 12 * * *", **BERLIN), create("off", "0 12 * * *")
    schedule_once(beat.app.tasks["note"], run_key="later", run_at=datetime(2027, 3, 28))
    beat.advance(hours=20)
    skipped.skip_next()
    disabled.disable("unpaid")
    skipped.backfill(beat.now.replace(day=25, hour=0), beat.now.replace(day=25))
    beat.restart()
    beat.clock.set(UPGRADE)


def in_words(fired):
    return sorted(f"{t.sent_at:%F %T} {t.slot:%F %T} {t.name or t.run_key} {t.args}" for t in fired)


def _plain(value):
    return value.isoformat() if isinstance(value, datetime) else value.hex()


def main():
    app = Celery("proj", broker="memory://")
    prepare(app)
    with ManualBeat(app, start=START) as beat:
        fill(beat)
        with Runtime.of(app).database.connect() as link:
            found = {
                name: [row._asdict() for row in link.execute(select(getattr(tables, name)))]
                for name in TABLES
            }
        found["fired"] = in_words(beat.advance_to(END))
    sections = (
        f'"{name}": [\n' + ",\n".join(json.dumps(row, default=_plain) for row in rows) + "\n]"
        for name, rows in found.items()
    )
    sys.stdout.write("{" + ",\n".join(sections) + "}\n")


if __name__ == "__main__":
    main()
