"""Watches the memory, threads and connections of the processes that live through a soak."""

import statistics
import threading
from contextlib import suppress
from typing import NamedTuple

import psutil

from benchmarks.harness.report import Figure


class Sample(NamedTuple):
    """The mean over a group of processes."""

    megabytes: float
    threads: float
    connections: float


# How much a process may gain. Pools fill up, and a backlog makes larger batches.
ALLOWED = Sample(megabytes=15, threads=1, connections=3)


class Vitals:
    def __init__(self, fleet):
        self._watched = {"beat": fleet.beats[:1], "worker process": fleet.workers[:1]}
        self._samples = {name: [] for name in self._watched}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()

    def figures(self):
        """The last fifth of the run against the second, by which all has warmed up."""
        for name, samples in self._samples.items():
            fifth = max(1, len(samples) // 5)
            for field, allowed in ALLOWED._asdict().items():
                series = [getattr(sample, field) for sample in samples]
                early, late = max(series[fifth : 2 * fifth]), statistics.median(series[-fifth:])
                note = f"from {early:.1f} to {late:.1f}; at most {max(series):.1f}"
                yield Figure(f"{name}: growth in {field}", late - early, "", None, allowed, note)

    def _watch(self):
        while not self._stopping.wait(1):
            for name, processes in self._watched.items():
                with suppress(psutil.NoSuchProcess):
                    self._samples[name].append(_sample(processes))


def _sample(processes):
    parents = [psutil.Process(process.pid) for process in processes]
    family = [each for parent in parents for each in (parent, *parent.children())]
    return Sample(
        statistics.fmean(each.memory_info().rss for each in family) / 1e6,
        statistics.fmean(each.num_threads() for each in family),
        statistics.fmean(len(each.net_connections("tcp")) for each in family),
    )
