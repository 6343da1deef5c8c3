"""Three beats and two workers behind proxies, and a seeded series of faults that overlap."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import redis
from kombu import Connection

from tests.support.project import BEAT_READY, WORKER_READY
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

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
    "worker killed": (1, [0]),
    "worker restarted": (0.5, [0]),
}
# Redis runs without persistence here, so each of these empties it.
FORGETFUL_KINDS = KINDS | {
    "broker killed": (0.6, [0]),
    "broker restarted": (0.3, [0]),
    "broker flushed": (0.6, [0]),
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
    """The first beat and worker are never killed, so that they have the whole run to leak in."""

    def __init__(self, project, source, database, broker, *, acks_late):
        self._starting = threading.Lock()  # A process is named by how many there are.
        self.is_on_redis = broker.url.startswith("redis")
        self.kills = []  # each killed worker's name, process id and time
        self.crashes = 0  # of workers, in Celery's own code
        self.tending = threading.Lock()  # held while a worker is being replaced
        self.project = project
        self.servers = {"database": database, "broker": broker}
        self.proxies = {name: Proxy(server.url) for name, server in self.servers.items()}
        project.write(
            source + _AIMING,
            taskq_url=self.proxies["database"].url,
            broker_url=self.proxies["broker"].url,
            task_default_queue=QUEUE,
            broker_connection_max_retries=None,
            task_acks_late=acks_late,
            worker_prefetch_multiplier=16,
            worker_enable_remote_control=self.is_on_redis,
            # So that the tasks of killed workers start again before the run is over.
            broker_transport_options={"visibility_timeout": 30} if acks_late else {},
        )
        self.beats = [self.new_beat() for _ in range(3)]
        self.workers = [self.new_worker() for _ in range(2)]
        for beat in self.beats:
            beat.wait_for_log(BEAT_READY)
        for worker in self.workers:
            worker.wait_for_log(WORKER_READY)
        self._closing = threading.Event()
        self._supervisor = threading.Thread(target=self._supervise, daemon=True)
        self._supervisor.start()

    def new_beat(self):
        with self._starting:
            return self.project.beat(wait=False)

    def new_worker(self):
        with self._starting:
            return self.project.worker(pool="prefork", wait=False)

    def replace_worker(self, number, *, was_cut_off):
        worker = self.workers[number]
        if was_cut_off:
            worker.kill()
            name = next(each for each in worker.command if each.startswith("--hostname="))
            self.kills.append((name.removeprefix("--hostname="), worker.pid, time.time()))
        else:
            worker.terminate(timeout=180)
        self.workers[number] = self.new_worker()

    def _supervise(self):
        """Celery can crash when Redis fails again while it cleans up after a first failure."""
        while not self._closing.wait(1):
            with self.tending:
                for number, worker in enumerate(self.workers):
                    log = "" if worker.is_alive else worker.log
                    traceback = log.partition("Unrecoverable error")[2]
                    if traceback and "/celery_taskq_beat/worker/" not in traceback:
                        self.crashes += 1
                        self.replace_worker(number, was_cut_off=True)

    def ended(self):
        return [process for process in (*self.beats, *self.workers) if not process.is_alive]

    def is_idle(self):
        with Connection(self.servers["broker"].url) as connection:
            channel = connection.default_channel
            return not channel.queue_declare(QUEUE, passive=not self.is_on_redis).message_count

    def close(self):
        self._closing.set()
        self._supervisor.join()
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
        table = FORGETFUL_KINDS if self._fleet.is_on_redis else KINDS
        kinds = list(table)[:count]
        kinds += rng.choices(kinds, [table[kind][0] for kind in kinds], k=count - len(kinds))
        for kind in kinds:
            target, _, action = kind.partition(" ")
            target = rng.randrange(action == "killed", 3) if target == "beat" else target
            length = min(rng.choice(table[kind][1]), seconds / 4)
            at = start + rng.uniform(0, seconds - length)
            by_target.setdefault(target, []).append((at, kind, length))
        with ThreadPoolExecutor(len(by_target)) as pool:
            list(pool.map(partial(self._torment, by_target), by_target))

    def _torment(self, by_target, target):
        for at, kind, length in sorted(by_target[target]):
            time.sleep(max(0, at - time.time()))
            began = time.time()
            noun, _, action = kind.partition(" ")
            strikes = {"beat": self._strike_beat, "worker": self._strike_worker}
            strikes.get(noun, self._strike_server)(target, action, length)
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

    def _strike_worker(self, _, action, _length):
        fleet = self._fleet
        wait_until(lambda: WORKER_READY in fleet.workers[1].log, "a new worker", timeout=180)
        with fleet.tending:
            if fleet.workers[1].is_alive:  # Else it stays dead, and is counted.
                fleet.replace_worker(1, was_cut_off=action == "killed")

    def _strike_server(self, name, action, length):
        server = self._fleet.servers[name]
        begin, end = {
            "restarted": (server.stop, server.start),
            "killed": (server.kill, server.start),
            "frozen": (server.freeze, server.thaw),
            "connections cut": (self._fleet.proxies[name].cut, lambda: None),
            "flushed": (partial(_flush, server.url), lambda: None),
        }[action]
        begin()
        time.sleep(length)
        end()


def _flush(url):
    with redis.Redis.from_url(url) as client:
        client.flushall()
