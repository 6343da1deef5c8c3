"""What Celery's own commands show of our settings, and `sync` beside a beat's own entries."""

import json

from cryptography.fernet import Fernet

from tests.support.marks import on_redis
from tests.support.servers import free_port

SECRET = "hunter2hunter2"


@on_redis
def test_reports_show_no_secret(project, broker):
    key = Fernet.generate_key().decode()
    project.write(
        f"""
        app.config_from_object(
            {{"CELERY_TASKQ_URL": "postgresql://u@127.0.0.1/app?password={SECRET}"}},
            namespace="CELERY",
        )
        """,
        **broker.settings,
        taskq_url=f"postgresql://user:{SECRET}@127.0.0.1:{free_port()}/app",
        taskq_engine_options={"connect_args": {"conninfo": f"password={SECRET}"}},
        taskq_encryption_keys=[key],
        taskq_retry_delay=77,
    )
    project.worker()
    for command in (["report"], ["inspect", "conf", "--timeout=30", "-d", "worker0@test"]):
        shown = project.run("-m", "celery", "-A", "proj", *command).stdout
        assert "taskq_url" in shown and "77" in shown
        assert SECRET not in shown and key not in shown


def test_sync_leaves_what_beat_adds_at_its_start(project):
    source = """
        from celery.signals import beat_init

        from celery_taskq_beat import cron

        app.conf.beat_schedule = {{{key!r}: {{"task": "note", "schedule": 60}}}}

        @beat_init.connect
        def add(sender, **_):
            if {adds}:
                sender.scheduler.add(name="added", task="note", schedule=60)
                app.add_periodic_task(60, note.s(), name="periodic")
                cron("@daily", note, name="cron")
        """

    def sync():
        synced = json.loads(project.taskq("sync", "--json").stdout)
        return [[each["name"] for each in synced[k]] for k in ("created", "updated", "retired")]

    beat = project.write(source.format(key="old", adds=True), result_expires=None).beat()
    assert sync() == [[], [], []]  # It knows the live beat for one on the same code.
    beat.terminate()
    project.write(source.format(key="new", adds=True))
    assert sync() == [["new"], [], ["old"]]
    beat = project.write(source.format(key="new", adds=False)).beat()
    assert "0 created, 0 updated, 3 retired" in beat.log
