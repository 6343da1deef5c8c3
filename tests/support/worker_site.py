"""A project with the tasks of `worker_tasks.py`, and the means to send it fires by hand."""

from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from celery import Celery
from celery.backends.database.session import ResultModelBase
from sqlalchemy import create_engine

from celery_taskq_beat.store.engine.database import Database, parse_url
from tests.support import services
from tests.support.brokers import ScratchBroker
from tests.support.databases import migrate, scratch_database
from tests.support.fires import Outbox
from tests.support.project import Project
from tests.support.waiting import wait_until

# Shorter waits than the product's, which a test would only sit out.
HURRY = """
from celery_taskq_beat.worker.celery_hooks import request as fire_request

fire_request.WAIT_SECONDS = 0.3
fire_request.WARY_SECONDS = 1
"""
TASKS = Path(__file__).with_name("worker_tasks.py").read_text()


class Site(Outbox):
    def __init__(self, project, broker, store_url, *, backend="database", source="", **settings):
        results = {"result_backend": f"db+sqlite:///{project.folder}/results.db"}
        if backend == "redis":
            results = {
                "result_backend": services.require("redis"),
                "result_backend_transport_options": {"global_keyprefix": f"{broker.prefix}:"},
                "result_expires": 600,
            }
        settings = broker.settings | results | {"taskq_url": store_url} | settings
        self.project = project.write(TASKS + HURRY + source, **settings)
        self.broker = broker
        app = Celery("proj", set_as_current=False, fixups=[])
        app.conf.update(settings)
        if backend == "database":  # Workers would race to make the backend's tables.
            engine = create_engine(results["result_backend"].removeprefix("db+"))
            ResultModelBase.metadata.create_all(engine)
            engine.dispose()
        super().__init__(app, Database(parse_url(store_url)))
        self.s = app.signature

    def runs_of(self, fire):
        runs = self.project.runs()
        return [run for run in runs if (vars(run).get("fire") or {}).get("id") == fire.id]

    def started(self, fire):
        return wait_until(lambda: self.runs_of(fire), f"a fire of {fire.actor} to start")

    def signals_of(self, fire):
        return [signal.name for signal in self.project.runs("signal", id=fire.task_id)]

    def result_of(self, fire):
        meta = self.app.backend.get_task_meta(fire.task_id, cache=False)
        return meta["status"], meta["result"]

    def wait_for_result(self, fire, status):
        wait_until(lambda: self.result_of(fire)[0] == status, f"the result to be {status}")

    def wait_for_drops(self, task_id, count=1):
        def drops():
            logs = (process.log for process in self.project.processes)
            return sum(log.count(f"[{task_id}] is dropped") for log in logs)

        wait_until(lambda: drops() >= count, f"{count} dropped copies")

    def open(self, gate):
        (self.project.folder / gate).touch()

    def close(self):
        super().close()
        self.database.close()
        self.app.close()


@contextmanager
def shared_site(folder, store_kind, broker_kind, **options):
    """A site that outlives one test."""
    with ExitStack() as stack:
        url = f"sqlite:///{folder}/store.sqlite3"
        if store_kind != "sqlite":
            url = stack.enter_context(scratch_database(store_kind))
        migrate(url)
        broker = stack.enter_context(closing(ScratchBroker(services.require(broker_kind))))
        project = stack.enter_context(closing(Project(folder)))
        yield stack.enter_context(closing(Site(project, broker, url, **options)))
