"""Three beats and two workers behind proxies, and a seeded series of faults that overlap."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from kombu import Connection

from tests.support.deployment import LONGEST_HOLD, silent_for
from tests.support.project import BEAT_READY, WORKER_READY
from tests.support.proxy import Proxy

# Each kind's share of the faults, and how many seconds it may last. A freeze that is longer than
# ten seconds outlasts a beat's lease and its timeouts.
KINDS = {
    "beat killed": (5, [0]),
    "beat frozen": (5, [0.5, 2, 4, 12]),
    "database restarted": (1, [0, 1]),
    "database killed": (1, [0, 1]),
    "database frozen": (1, [0.5, 1, 3, 11]),
    "database connections cut": (3, [0]),
    "broker frozen": (1, [0.5, 1, 3, 6]),
    "broker connections cut": (2, [0]),
    "broker killed": (0.2, [0]),
    "broker restarted": (0.2, [0]),
}
QUEUE = "soak"

# A signal from outside would nearly always find a beat asleep. So a beat that finds the file
# `aim-PID` removes it when its batch is half sent, and stays there for a moment.
_AIMING = """
from pathlib import Path
from celery.signals import after_task_publish

since_aimed = []

@after_task_publish.connect
def stand_still(**_):
    if os.path.exists(aim := f"aim-{os.getpid()}"):
        since_aimed.append(None)
        if len(since_aimed) == 3:
            time.sleep(0.1)  # Beat then writes what it has buffered.
        elif len(since_aimed) >= 6:
            since_aimed.clear()
            Path(aim).unlink(missing_ok=True)
            time.sleep(0.1)
"""


class Fleet:
    """The first beat is never killed, so that it has the whole run in which to leak."""

    def __init__(self, project, source, database, broker):
        self.project = project
        self.servers = {"database": database, "broker": broker}
        self.proxies = {name: Proxy(server.url) for name, server in self.servers.items()}
        project.write(
            source + _AIMING,
            taskq_url=self.proxies["database"].url,
            broker_url=self.proxies["broker"].url,
            task_default_queue=QUEUE,
            broker_connection_max_retries=None,
            # Celery would let go of a message that a broken connection has caught unstarted.
            task_acks_late=True,
            worker_prefetch_multiplier=16,
            worker_enable_remote_control=False,
        )
        self.beats = [self.new_beat() for _ in range(3)]
        self.workers = [project.worker(pool="prefork", wait=False) for _ in range(2)]
        for beat in self.beats:
            beat.wait_for_log(BEAT_READY)
        for worker in self.workers:
            worker.wait_for_log(WORKER_READY)

    def new_beat(self):
        return self.project.beat(wait=False)

    def ended(self):
        return [process for process in (*self.beats, *self.workers) if not process.is_alive]

    def is_idle(self):
        if silent_for(self.workers) < LONGEST_HOLD:
            return False
        with Connection(self.servers["broker"].url) as connection:
            return not connection.default_channel.queue_declare(QUEUE, passive=True).message_count

    def close(self):
        for proxy in self.proxies.values():
            proxy.close()


class Mayhem:
    def __init__(self, fleet, rng, log_file):
        self.done = Counter()
        self._fleet = fleet
        self._rng = rng
        self._log_file = log_file
        self._lock = threading.Lock()

    def run(self, count, start, seconds):
        """Each target takes its faults in turn, and the targets do not wait for each other."""
        rng, by_target = self._rng, {}
        kinds = list(KINDS)[:count]
        kinds += rng.choices(kinds, [KINDS[kind][0] for kind in kinds], k=count - len(kinds))
        for kind in kinds:
            target, _, action = kind.partition(" ")
            target = rng.randrange(action == "killed", 3) if target == "beat" else target
            length = min(rng.choice(KINDS[kind][1]), seconds / 4)
            at = start + rng.uniform(0, seconds - length)
            by_target.setdefault(target, []).append((at, kind, length))
        with ThreadPoolExecutor(len(by_target)) as pool:
            list(pool.map(partial(self._torment, by_target), by_target))

    def _torment(self, by_target, target):
        for at, kind, length in sorted(by_target[target]):
            time.sleep(max(0, at - time.time()))
            began = time.time()
            strike = self._strike_server if isinstance(target, str) else self._strike_beat
            strike(target, kind.partition(" ")[2], length)
            with self._lock, self._log_file.open("a") as log:
                self.done[kind] += 1
                print(f"{began:.3f} {time.time():.3f} {kind} ({target})", file=log)

    def _strike_beat(self, number, action, length):
        beats = self._fleet.beats
        beat = beats[number]
        aim = self._fleet.project.folder / f"aim-{beat.pid}"
        aim.touch()
        give_up = time.monotonic() + 2
        while aim.exists() and time.monotonic() < give_up:
            time.sleep(0.01)
        aim.unlink(missing_ok=True)
        if not beat.is_alive:
            return  # It stays dead, and is counted.
        if action == "killed":
            beat.kill()
            beats[number] = self._fleet.new_beat()
        else:
            beat.freeze()
            time.sleep(length)
            beat.thaw()

    def _strike_server(self, name, action, length):
        server = self._fleet.servers[name]
        begin, end = {
            "restarted": (server.stop, server.start),
            "killed": (server.kill, server.start),
            "frozen": (server.freeze, server.thaw),
            "connections cut": (self._fleet.proxies[name].cut, lambda: None),
        }[action]
        begin()
        time.sleep(length)
        end()
