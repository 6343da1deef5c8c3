"""A project's processes, and an app in the test's own process that shares their store and broker.

site = Deployment(project, app, broker, migrated_url, source)
site.start(beats=2, workers=1)
schedule_once(site.note, "hello", run_in=1)
[run] = site.runs_when_quiet()                  # a project's run, with .name and .slot
"""

import time
from datetime import datetime

from celery_taskq_beat import StoreUnavailable, list_fires, list_scheduled
from celery_taskq_beat.model import UNFINISHED, headers
from celery_taskq_beat.worker.celery_hooks.request import WAIT_SECONDS
from tests.support.project import BEAT_READY, WORKER_READY
from tests.support.waiting import wait_until

LONGEST_HOLD = WAIT_SECONDS + 2


def silent_for(workers):
    """Seconds since any of them logged. A message that waits asks again within `LONGEST_HOLD`."""
    return time.time() - max((each.log_file.stat().st_mtime for each in workers), default=0)


class Deployment:
    def __init__(self, project, app, broker, store_url, source="", **settings):
        settings = broker.settings | {"taskq_url": store_url} | settings
        self.project = project.write(source, **settings)
        self.app = app
        self.note = app.signature("note")
        self._broker = broker
        app.conf.update(settings)

    def start(self, *, beats=0, workers=0, **worker_options):
        """Starts them side by side, and gives the beats and then the workers once all are ready."""
        project = self.project
        started = [(project.beat(wait=False), BEAT_READY) for _ in range(beats)]
        for _ in range(workers):
            started.append((project.worker(wait=False, **worker_options), WORKER_READY))
        return [process.wait_for_log(ready, timeout=120) for process, ready in started]

    def runs_when_quiet(self, timeout=120):
        """Waits until no one-off is pending, every fire has ended and no copy is on its way."""
        workers = [each for each in self.project.processes if each.name.startswith("worker")]

        def silence():
            return LONGEST_HOLD if any(fire.copy > 1 for fire in list_fires()) else 0.2

        wait_until(
            lambda: self._is_quiet() and silent_for(workers) > silence(),
            "all fires to end",
            timeout=timeout,
            interval=0.25,
        )
        runs = self.project.runs()
        for run in runs:
            slot = run.headers.get(headers.SLOT)
            run.name, run.slot = (
                run.headers.get(headers.NAME),
                slot and datetime.fromisoformat(slot),
            )
        return runs

    def _is_quiet(self):
        try:
            is_busy = any(list_scheduled()) or any(
                any(list_fires(state=state, limit=1)) for state in UNFINISHED
            )
        except StoreUnavailable:  # Its connection predates a restart of the server.
            return False
        return not (is_busy or self._broker.size())
