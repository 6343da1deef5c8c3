import json
import pickle
import re
import secrets
import sys
from pathlib import Path

import pytest
from sqlalchemy import inspect, make_url

from celery_taskq_beat import ConfigurationError
from celery_taskq_beat.contrib.django import DatabaseUrl
from celery_taskq_beat.store.engine.database import parse_url
from tests.support import services
from tests.support.databases import execute, plain_engine
from tests.support.django_site import SITE, entry_of
from tests.support.marks import on_mysql, on_servers

ODD = "p@ss:w/ord?#%41 &é+"
NEW_YORK = {"TIME_ZONE": "America/New_York"}


def run_on_site(project, database, *arguments, check=True, **settings):
    site = {"DATABASES": {"default": database}, "pymysql": True, **settings}
    project.env |= {"SITE": json.dumps(site), "DJANGO_SETTINGS_MODULE": "site_settings"}
    start = f"import sys; sys.path.append({str(SITE)!r}); import django.core.management as m"
    return project.run("-c", f"{start}; m.execute_from_command_line()", *arguments, check=check)


@pytest.mark.usefixtures("no_django_leftovers")
@pytest.mark.parametrize(
    ("store_kind", "database", "settings", "arguments"),
    [
        ("sqlite", {}, {"USE_TZ": True}, []),
        ("sqlite", {"TEST": {"NAME": "test.sqlite3"}}, {"USE_TZ": False, **NEW_YORK}, []),
        ("postgresql", {}, {"USE_TZ": False, **NEW_YORK}, []),
        ("postgresql", {"OPTIONS": {"server_side_binding": True}, **NEW_YORK}, {}, []),
        ("postgresql", {}, {"USE_TZ": True}, ["--parallel=2"]),
        ("postgresql", NEW_YORK, {"psycopg2": True}, []),
        ("mysql", {}, {"USE_TZ": False, **NEW_YORK}, []),
        ("mysql", NEW_YORK, {"USE_TZ": True, "pymysql": False}, []),
    ],
    ids=[
        "memory",
        "file",
        "postgresql-naive",
        "postgresql-zoned",
        "parallel",
        "psycopg2",
        "mysql",
        "mysqlclient",
    ],
)
def test_djangos_test_runner(project, store_kind, store_url, database, settings, arguments):
    if settings.get("pymysql") is False:
        services.require_driver("mysqldb")
    if services.is_behind_a_pooler(store_kind):
        pytest.skip("Django cannot drop its test database through a pooler.")
    entry = entry_of(store_url, **database)
    settings = {"USE_TZ": True, **settings}
    done = run_on_site(project, entry, "test", "shop.checks", "--noinput", *arguments, **settings)
    # One mark a test. Python 3.12.1 leaves skipped ones out of its count.
    assert re.search(r"^[.s]{13}$", done.stderr, re.MULTILINE)
    assert inspect(plain_engine(store_url)).get_table_names() == [], "the real database was used"


@on_mysql
def test_a_character_set_that_garbles_names_is_refused(project, migrated_url):
    entry = entry_of(migrated_url, OPTIONS={"charset": "latin1"})
    call = "from django.db import connection as c; import celery_taskq_beat as t"
    call += "; t.cancel_scheduled('k', connection=c)"
    done = run_on_site(project, entry, "shell", "-c", call, check=False)
    assert "Add 'charset': 'utf8mb4'" in done.stderr


@pytest.mark.parametrize(
    ("store_kind", "settings", "driver"),
    [
        ("postgresql", {"psycopg2": True}, "psycopg2"),
        ("mysql", {"pymysql": True}, "pymysql"),
        ("mysql", {"pymysql": False}, "mysqldb"),
    ],
)
def test_the_store_uses_djangos_driver(project, store_url, settings, driver):
    services.require_driver(driver)
    show = """
from django.conf import settings
from django.db import connection
from celery_taskq_beat.store.engine.database import parse_url

url = parse_url(settings.CELERY_TASKQ_URL.render_as_string(hide_password=False))
print(url.get_driver_name(), connection.Database.__name__.lower())
"""
    done = run_on_site(project, entry_of(store_url), "shell", "-c", show, **settings)
    assert done.stdout.split()[-2:] == [driver, driver]


@on_servers
def test_a_stale_snapshot_is_djangos_error_with_the_mend(project, migrated_url, store_kind):
    entry = entry_of(migrated_url)
    isolate = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
    if store_kind == "mysql":
        if not execute(migrated_url, "SHOW VARIABLES LIKE 'innodb_snapshot_isolation'"):
            pytest.skip("This server has no innodb_snapshot_isolation.")
        entry["OPTIONS"]["isolation_level"] = "repeatable read"
        isolate = "SET innodb_snapshot_isolation = ON"
    script = f"""
from celery import Celery
from django.db import connection, transaction
from celery_taskq_beat import create_schedule

app = Celery()
app.config_from_object("django.conf:settings", namespace="CELERY")
schedule = create_schedule(app.signature("x"), 60)
with transaction.atomic():
    connection.cursor().execute({isolate!r})
    schedule.refresh(connection=connection)
    schedule.skip_next()
    schedule.disable(connection=connection)
"""
    done = run_on_site(project, entry, "shell", "-c", script, check=False)
    last_line = done.stderr.splitlines()[-1]
    assert last_line.startswith("django.db.utils.OperationalError")
    assert "Run the whole transaction again" in last_line


def url_for(engine, **entry):
    given = DatabaseUrl({"ENGINE": f"django.db.backends.{engine}", "NAME": "shop", **entry})
    return parse_url(given.render_as_string(hide_password=False))


def reached_with(url):
    """What the driver is told."""
    arguments = url.get_dialect()().create_connect_args(url)[1]
    return {name: value for name, value in arguments.items() if name != "client_flag"}


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"HOST": "", "PORT": "", "USER": ""}, {}),
        (
            {"USER": "me@corp", "PASSWORD": ODD, "HOST": "::1", "PORT": 6432},
            {"user": "me@corp", "password": ODD, "host": "::1", "port": 6432},
        ),
        ({"PASSWORD": ODD}, {"password": ODD}),
        ({"HOST": "/cloudsql/a:b:c"}, {"host": "/cloudsql/a:b:c"}),
        ({"HOST": "/run/pg", "PORT": "5433"}, {"host": "/run/pg", "port": "5433"}),
        ({"HOST": "a,b", "PORT": "1,2"}, {"host": "a,b", "port": "1,2"}),
        (
            {"OPTIONS": {"sslmode": "verify-full", "sslrootcert": Path("/a b.crt"), "pool": True}},
            {"sslmode": "verify-full", "sslrootcert": "/a b.crt"},
        ),
        (
            {"OPTIONS": {"options": "-c search_path=app", "assume_role": "the owner"}},
            {"options": r"-c search_path=app -c role=the\ owner"},
        ),
    ],
)
def test_postgresql_is_reached_as_django_reaches_it(entry, expected):
    found = reached_with(url_for("postgresql", **entry))
    assert {name: str(value) for name, value in found.items()} == {
        name: str(value) for name, value in {"dbname": "shop", **expected}.items()
    }


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"HOST": "/run/my.sock"}, {"unix_socket": "/run/my.sock"}),
        ({"OPTIONS": {"ssl": {"ca": "/ca.pem"}, "charset": "utf8"}}, {"ssl": {"ca": "/ca.pem"}}),
        ({"USER": "a", "OPTIONS": {"user": "b", "ssl_disabled": False}}, {"user": "b"}),
        ({"OPTIONS": {"read_default_file": "/my.cnf"}}, {"read_default_file": "/my.cnf"}),
    ],
)
def test_mysql_is_reached_as_django_reaches_it(entry, expected, monkeypatch):
    monkeypatch.setitem(sys.modules, "MySQLdb", pytest.importorskip("pymysql"))
    assert reached_with(url_for("mysql", **entry)) == {"database": "shop", **expected}


@on_mysql
def test_an_odd_password_logs_in(store_url):
    account = {"user": f"taskq_{secrets.token_hex(4)}", "password": ODD.replace("é", "")}
    name = make_url(store_url).database
    entry = entry_of(store_url, USER=account["user"], PASSWORD=account["password"])
    execute(store_url, "CREATE USER :user@'%' IDENTIFIED BY :password", account)
    try:
        execute(store_url, f"GRANT SELECT ON {name}.* TO :user@'%'", account)
        url = DatabaseUrl(entry).render_as_string(hide_password=False)
        assert execute(url, "SELECT DATABASE()") == [(name,)]
    finally:
        execute(store_url, "DROP USER :user@'%'", account)


def test_the_setting_hides_its_password_and_survives_pickling():
    url = DatabaseUrl({"ENGINE": "django.contrib.gis.db.backends.postgis", "PASSWORD": "hunter2"})
    assert "hunter2" not in f"{url} {url!r} {url.render_as_string()}"
    assert "hunter2" in pickle.loads(pickle.dumps(url)).render_as_string(hide_password=False)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"default": {"ENGINE": "django.db.backends.sqlite3"}}, "one entry of DATABASES"),
        ({"ENGINE": "django.db.backends.oracle"}, "oracle"),
        ({"ENGINE": "django.db.backends.mysql", "PORT": "abc"}, "PORT 'abc'"),
        ({"ENGINE": "django.db.backends.mysql", "OPTIONS": {"ssl": object()}}, "connect_args"),
        ({"ENGINE": "django.db.backends.sqlite3", "NAME": "file:a?mode=ro"}, "URI"),
        ({"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}, "nothing would last"),
    ],
)
def test_what_cannot_be_a_store_is_refused(entry, message):
    with pytest.raises(ConfigurationError, match=message):
        parse_url(DatabaseUrl(entry).render_as_string(hide_password=False))
