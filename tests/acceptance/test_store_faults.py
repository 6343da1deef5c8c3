"""A store that takes no writes says so, loses nothing, and is used again with no restart."""

import errno
import os
import re
import resource
import subprocess
from collections import Counter
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import make_url

from celery_taskq_beat import (
    OneOff,
    StoreUnavailable,
    cancel_scheduled,
    create_schedule,
    schedule_many,
    schedule_once,
)
from celery_taskq_beat.runtime import Runtime
from tests.support import services
from tests.support.databases import execute, migrate
from tests.support.deployment import Deployment
from tests.support.marks import on_redis, on_sqlite
from tests.support.waiting import wait_until

pytestmark = on_redis
on_both = pytest.mark.parametrize("store_kind", ["sqlite", "postgresql"])


@on_both
def test_a_full_disk(project, app, broker, store_kind, tmp_path, own_server):
    server = own_server("postgresql") if store_kind == "postgresql" else None
    with ExitStack() as stack:
        disk = stack.enter_context(small_disk((server.folder if server else tmp_path) / "disk"))
        stack.callback(project.close)
        url = database_on(disk, server) if server else f"sqlite:///{disk}/store.sqlite3"
        migrate(url)
        site = Deployment(project, app, broker, url)
        check_the_store(site, lambda: filled(disk), "disk is full|No space left on device")


@on_sqlite
def test_a_file_that_may_not_grow(project, app, broker, migrated_url):
    """A full disk for those who may not mount one."""
    site = Deployment(project, app, broker, migrated_url)
    check_the_store(site, lambda: file_size_limit(project), "disk I/O error|disk is full")


@on_both
def test_a_read_only_store(project, app, broker, store_kind, store_url):
    if services.is_behind_a_pooler(store_kind):
        pytest.skip("A pooler's open sessions do not take on the database's new setting.")
    migrate(store_url)
    site = Deployment(project, app, broker, store_url)
    read_only = read_only_file if store_kind == "sqlite" else read_only_database
    check_the_store(site, lambda: read_only(store_url, app), "read-?only")


def check_the_store(site, fault, words):
    past, ballast = datetime.now(UTC) - timedelta(seconds=1), os.urandom(400).hex()
    accepted = [f"before-{n}" for n in range(100)]
    schedule_many(OneOff(site.note, [name, ballast], run_at=past) for name in accepted)
    schedule = create_schedule(site.note, 1, args=["slot"], max_runs=3)
    slots = [schedule.next_slot + timedelta(seconds=n) for n in range(3)]

    with fault():
        beat = site.project.beat(wait=False)
        with pytest.raises(StoreUnavailable, match=f"The store at .* failed: .*({words})"):
            for n in range(500):  # A file may have some room left inside.
                schedule_once(site.note, f"during-{n}", ballast, run_at=past, run_key=f"during-{n}")
                accepted.append(f"during-{n}")
        with pytest.raises(StoreUnavailable, match=words):
            schedule_many(OneOff(site.note, ["refused", ballast], run_in=0) for _ in range(500))
        beat.wait_for_log("Beat cannot go on")
        assert re.search(words, beat.log)
        assert "Traceback" not in beat.log and ballast not in beat.log

    site.start(workers=1)
    assert not cancel_scheduled(f"during-{n}")  # the one that was refused
    schedule_once(site.note, "after", run_in=0)
    wait_until(lambda: schedule.refresh().state == "finished", "beat to recover", timeout=30)
    runs = site.runs_when_quiet()

    assert Counter(run.args[0] for run in runs) == Counter([*accepted, "after", *["slot"] * 3])
    assert sorted(run.slot for run in runs if run.args == ["slot"]) == slots
    assert schedule.consecutive_failures == 0


@contextmanager
def small_disk(folder):
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m,mode=700", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("This user may not mount a small file system.")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def database_on(disk, server):
    owner = server.folder.stat()
    os.chown(disk, owner.st_uid, owner.st_gid)
    execute(server.url, f"CREATE TABLESPACE small LOCATION '{disk}'")
    execute(server.url, "CREATE DATABASE store TABLESPACE small")
    return make_url(server.url).set(database="store").render_as_string()


@contextmanager
def filled(disk):
    filler = disk / "filler"
    with pytest.raises(OSError) as full, filler.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    assert full.value.errno == errno.ENOSPC
    yield
    filler.unlink()


@contextmanager
def file_size_limit(project):
    """For this process, and those that it starts meanwhile."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64 * 1024, usual[1]))
    try:
        yield
    finally:
        for pid in (os.getpid(), *(each.pid for each in project.processes if each.is_alive)):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, usual)


@contextmanager
def read_only_file(url, app):
    """Root ignores a file's mode. SQLite takes a later format's write version the same way."""

    def set_write_version(version):
        # Closing the file in this process would drop SQLite's locks on it.
        write = ["dd", f"of={make_url(url).database}", "bs=1", "seek=18", "conv=notrunc"]
        subprocess.run(write, input=bytes([version]), capture_output=True, check=True)

    Runtime.of(app).database.close()
    set_write_version(3)
    yield
    set_write_version(2)


@contextmanager
def read_only_database(url, app):
    """As on a standby, a session that began read-only stays so."""
    alter = f"ALTER DATABASE {make_url(url).database} SET default_transaction_read_only"
    admin_url = services.admin_url_of("postgresql")
    Runtime.of(app).database.close()
    execute(admin_url, f"{alter} = on")
    yield
    execute(admin_url, f"{alter} = off")
