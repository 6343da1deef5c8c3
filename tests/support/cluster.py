"""Lets pytest-celery's nodes stand for local servers and processes, in place of containers.

`tests/acceptance/conftest.py` overrides pytest-celery's fixtures with these.
"""

from signal import Signals


class LocalServer:
    def __init__(self, url):
        self.celeryconfig = {"url": url, "host_url": url}

    def ready(self):
        return True  # `services.require` has checked.


class LocalProcess:
    """`start()` starts a `Process`, and returns once it is ready."""

    def __init__(self, start, queue=None):
        self._start = start
        self._queue = queue
        self.process = start()

    @property
    def name(self):
        return self.process.name

    @property
    def status(self):
        return "running" if self.process.is_alive else "exited"

    def ready(self):
        return self.process.is_alive

    def logs(self):
        return self.process.log

    def worker_queue(self):
        return self._queue

    def kill(self, signal):
        self.process.send(Signals[signal])
        self.process.wait()

    def restart(self, timeout):
        self.process.terminate(timeout)
        self.process = self._start()

    def reload(self):
        """Nothing is cached."""
