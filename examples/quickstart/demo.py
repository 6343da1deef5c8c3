"""Runs the app in tasks.py under a real beat and worker for a while, in a temporary folder."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from tasks import app, close_auction, say

from celery_taskq_beat import schedule_once
from celery_taskq_beat.errors import StoreNotReady

CELERY = [sys.executable, "-m", "celery", "--quiet", "-A", "tasks"]


@contextlib.contextmanager
def running(*arguments: str) -> Iterator[subprocess.Popen[bytes]]:
    # In a session of its own, so that Ctrl-C reaches only this script, which stops it in order.
    process = subprocess.Popen([*CELERY, *arguments], start_new_session=True)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def schedule_auction(beat: subprocess.Popen[bytes]) -> None:
    """Only beat creates the store, so this tries until it has."""
    while beat.poll() is None:
        try:
            entry = schedule_once(
                close_auction, 42, run_in=timedelta(seconds=4), run_key="close:42"
            )
        except StoreNotReady:
            time.sleep(0.2)
        else:
            return say(f"stored a one-off, to close auction 42 at {entry.run_at:%H:%M:%S}")
    sys.exit("Beat did not start.")


def demonstrate(seconds: float) -> None:
    print(f"Running beat and a worker for {seconds:g} seconds. Times are UTC. Ctrl-C stops them.\n")
    with app.connection_for_write() as broker:  # This broker's tables must be made by one process.
        app.amqp.queues["celery"](broker.default_channel).declare()
    with running("worker", "--pool", "solo"), running("beat", "-S", "taskq") as beat:
        schedule_auction(beat)
        time.sleep(seconds)
    for command in ("list", "history"):
        print(f"\n$ celery -A tasks taskq {command}", flush=True)
        subprocess.run([*CELERY, "taskq", command], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=12)
    seconds = parser.parse_args().seconds
    os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parent)
    for variable in ("TASKQ_URL", "CELERY_BROKER_URL", "CELERY_RESULT_BACKEND"):
        os.environ.pop(variable, None)  # The demo must stay away from a real store or broker.
    for number in (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        signal.signal(number, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
    ):
        demonstrate(seconds)
