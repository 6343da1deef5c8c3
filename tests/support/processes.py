"""A child process whose output goes to a file. Signals go by pid, to it and its descendants."""

import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.waiting import wait_until


class Process:
    def __init__(self, command, log_file, **popen_options):
        self.command = [str(part) for part in command]
        self.log_file = Path(log_file)
        self.name = self.log_file.stem
        with self.log_file.open("ab") as output:
            self._start_of_log = output.tell()
            self._popen = psutil.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                **popen_options,
            )
        self.pid = self._popen.pid
        self._descendants = set()

    @property
    def log(self):
        return self.log_file.read_bytes()[self._start_of_log :].decode(errors="replace")

    @property
    def is_alive(self):
        return self._popen.poll() is None

    @property
    def is_frozen(self):
        return self.is_alive and self._popen.status() == psutil.STATUS_STOPPED

    def wait_for_log(self, text, timeout=60):
        """Fails at once if the process ends without having written `text`."""
        wait_until(
            lambda: text in self.log or not self.is_alive,
            f"{self.name} to log {text!r}",
            timeout=timeout,
        )
        assert text in self.log, f"{self.name} ended without logging {text!r}:\n{self.log[-3000:]}"
        return self

    def wait(self, timeout=60):
        """The exit code, once the process has ended."""
        wait_until(lambda: not self.is_alive, f"{self.name} to end", timeout=timeout, interval=0.01)
        return self._popen.returncode

    def send(self, number):
        """Signals the process itself, and none of its children."""
        self._family()
        if self.is_alive:
            self._popen.send_signal(number)

    def terminate(self, timeout=60):
        """Asks for an orderly stop, and returns the exit code."""
        self.send(signal.SIGTERM)
        return self.wait(timeout)

    def kill(self):
        self.freeze()  # So that no child is born, or sees another die.
        self._send_to_family(signal.SIGKILL)
        self.wait()

    def freeze(self):
        self.send(signal.SIGSTOP)
        self._send_to_family(signal.SIGSTOP)

    def thaw(self):
        self._send_to_family(signal.SIGCONT)

    def _send_to_family(self, number):
        for member in self._family():
            with suppress(psutil.NoSuchProcess):
                member.send_signal(number)

    def _family(self):
        """Descendants are remembered, since they may outlive their parent."""
        if not self.is_alive:
            return list(self._descendants)
        with suppress(psutil.NoSuchProcess):
            self._descendants.update(self._popen.children(recursive=True))
        return [self._popen, *self._descendants]
