"""With `enable_utc` off, entries follow the host's clock, however its zone is given."""

import os
import shutil
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from importlib.resources import files

import pytest
from celery.schedules import crontab
from celery.utils import time as celery_time
from dateutil import tz

from celery_taskq_beat import InvalidInput, create_schedule, get_schedule
from celery_taskq_beat.testing import ManualBeat
from celery_taskq_beat.timing.parsing import app_timezone, read_timezone

PARIS = files("tzdata") / "zoneinfo/Europe/Paris"


@pytest.fixture
def host(app):
    """`host(value)` sets `TZ`."""

    def read_again():
        time.tzset()
        vars(celery_time.timezone).pop("local", None)
        with suppress(ImportError):  # Newer releases of Celery ask it.
            from tzlocal import unix

            unix._cache_tz = unix._cache_tz_name = None

    def set_zone(value):
        patch.setenv("TZ", str(value))
        read_again()

    app.conf.update(enable_utc=False, result_expires=None)
    with pytest.MonkeyPatch.context() as patch:
        yield set_zone
    read_again()


def nine_by_stock_beat(app, after):
    last_run_at = after.astimezone(app.timezone)
    rule = crontab(minute=0, hour=9, app=app, nowfun=lambda: last_run_at)
    return after + rule.remaining_estimate(last_run_at)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("value", "january", "july"),
    [
        ("CST-8", "01:00", "01:00"),
        ("UTC0", "09:00", "09:00"),
        ("UTC+3", "12:00", "12:00"),
        ("IST-5:30", "03:30", "03:30"),
        ("<-0330>3:30", "12:30", "12:30"),
        ("CET-1CEST,M3.5.0,M10.5.0/3", "08:00", "07:00"),
        ("AEST-10AEDT,M10.1.0,M4.1.0/3", "22:00", "23:00"),
        ("AAA6BBB", "15:00", "14:00"),
        ("Nowhere", "09:00", "09:00"),
        (":Europe/Paris", "08:00", "07:00"),
        ("a copied file", "08:00", "07:00"),
    ],
)
def test_entries_fire_by_the_hosts_clock(app, host, tmp_path, value, january, july):
    host(shutil.copy(PARIS, tmp_path / "localtime") if value == "a copied file" else value)
    daily = crontab(minute=0, hour=9)
    own_class = type("Own", (crontab,), {})(minute=0, hour=9)
    app.conf.beat_schedule = {
        name: {"task": "note", "schedule": when}
        for name, when in {"daily": daily, "own": own_class, "interval": 86000}.items()
    }
    for month, expected in ((1, january), (7, july)):
        start = datetime(2027, month, 10, 0, 10, tzinfo=UTC)
        with ManualBeat(app, start=start) as beat:
            slots = {task.name: task.slot for task in beat.advance(days=1)}
        assert slots["interval"] == start + timedelta(seconds=86000)
        assert f"{slots['daily']:%H:%M}" == f"{slots['own']:%H:%M}" == expected
        assert time.localtime(slots["daily"].timestamp())[3:5] == (9, 0)
        # Before 5.7, Celery misreads an offset west of Greenwich.
        if start.astimezone(app.timezone).utcoffset() == start.astimezone().utcoffset():
            assert slots["daily"] == nine_by_stock_beat(app, start)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_stored_zone_means_the_same_on_another_host(app, host):
    host("CET-1CEST,M3.5.0,M10.5.0/3")
    with ManualBeat(app, start=datetime(2027, 3, 27, tzinfo=UTC)):
        create_schedule(app.signature("note"), "0 9 * * *")
        host("UTC0")
        handle = get_schedule("note").update(description="edited elsewhere")
        assert handle.timezone == "TZ=CET-1CEST,M3.5.0,M10.5.0/3"
        assert [slot.hour for slot in handle.next_slots(2)] == [8, 7]


def test_a_link_into_the_zone_database_keeps_its_name(app, host, tmp_path):
    os.symlink(PARIS, tmp_path / "localtime")
    host(f":{tmp_path}/localtime")
    assert app_timezone(app) == "Europe/Paris"


@pytest.mark.parametrize(
    ("zone", "name"),
    [
        (timezone(timedelta(minutes=330)), "TZ=<+0530>-5:30"),
        (tz.tzfile(str(PARIS)), "Europe/Paris"),
    ],
)
def test_celerys_timezone_may_be_any_tzinfo(app, zone, name):
    app.conf.timezone = zone
    assert app_timezone(app) == name


@pytest.mark.parametrize("text", ["UTC+8", "CST-8", "TZ=CET", "TZ=CET-1CEST,M13.5.0,M10.5.0"])
def test_a_rule_needs_its_prefix_and_must_be_whole(text):
    with pytest.raises(InvalidInput, match="unknown"):
        read_timezone(text)
