"""A beat's gauges. They are read when metrics are collected, on the collector's thread."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation

from celery_taskq_beat.errors import StoreError
from celery_taskq_beat.store import beats
from celery_taskq_beat.store.engine.database import Database
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.reports import gauges
from celery_taskq_beat.telemetry.providers import SCOPE

logger = logging.getLogger(__name__)

STORE_TIMEOUT = 2
_QUIET_AFTER_FAILURE = 1  # seconds, so that one collection waits for a silent store only once

Values = Mapping[Any, float]  # by the tuple of the labels' values

Read = Callable[[Link], Values]

_STORE_GAUGES: dict[str, tuple[str, str, tuple[str, ...], Read | None]] = {
    # The reports lie above this package, so beat passes in the function that reads this one.
    "taskq.health.findings": (
        "{item}",
        "What `status` finds, as the number of things that each finding is about",
        ("kind", "severity"),
        None,
    ),
    "taskq.cron.consecutive_failures": (
        "{strike}",
        "The most strikes on any one schedule",
        ("actor",),
        lambda link: {(actor,): n for actor, n in gauges.consecutive_failures(link).items()},
    ),
    "taskq.cron.disabled_schedules": (
        "{schedule}",
        "Schedules that are disabled",
        ("actor", "disabled_by"),
        lambda link: {tuple(key): n for key, n in gauges.disabled_schedules(link).items()},
    ),
    "taskq.cron.backlog": (
        "{fire}",
        "Schedules, one-offs and fires that are due and not yet sent",
        ("actor",),
        lambda link: {(actor,): n for actor, (n, _) in gauges.backlog(link).items()},
    ),
    "taskq.cron.backlog_age": (
        "s",
        "How long the oldest of the backlog has waited",
        ("actor",),
        lambda link: {(actor,): age for actor, (_, age) in gauges.backlog(link).items()},
    ),
    "taskq.cron.overdue_successes": (
        "{schedule}",
        "Schedules that have gone longer than expected with no success",
        ("actor",),
        lambda link: {(actor,): n for actor, n in gauges.overdue_successes(link).items()},
    ),
    "taskq.beat.live": (
        "{beat}",
        "Beats with a recent heartbeat in the store",
        (),
        lambda link: {(): len(beats.live(link))},
    ),
}

# A provider keeps its first callbacks for good, so they look up the beats that run now.
_running: WeakKeyDictionary[MeterProvider, list["Gauges"]] = WeakKeyDictionary()


class Gauges:
    def __init__(self, database: Database, monotonic: Callable[[], float], findings: Read) -> None:
        self._database = database
        self._findings = findings
        self._monotonic = monotonic
        self._ticked_at = monotonic()
        self._quiet_until = -math.inf
        self._seen: defaultdict[str, set[tuple[str, ...]]] = defaultdict(set)

    def note_tick(self) -> None:
        self._ticked_at = self._monotonic()

    def offer_to(self, provider: MeterProvider) -> None:
        if provider not in _running:
            _running[provider] = _register(provider)
        if self not in _running[provider]:
            _running[provider].append(self)

    def close(self) -> None:
        for running in _running.values():
            if self in running:
                running.remove(self)
        self._database.close()

    def seconds_since_tick(self) -> float:
        return self._monotonic() - self._ticked_at

    def tick_age(self) -> list[Observation]:
        return [Observation(self.seconds_since_tick())]

    def from_store(self, name: str) -> list[Observation]:
        """Nothing in an outage, since any number would be a guess."""
        *_, labels, read = _STORE_GAUGES[name]
        file = self._database.file
        if time.monotonic() < self._quiet_until or (file and not file.exists()):
            return []
        try:
            with self._database.connect() as link:
                values = (read or self._findings)(link)
        except StoreError as error:
            logger.debug("Gauges are not read: %s", error)
            self._quiet_until = time.monotonic() + _QUIET_AFTER_FAILURE
            return []
        # Some backends go on showing the last value of a series that ends, so it falls to 0.
        seen = self._seen[name] = self._seen[name] | values.keys()
        return [
            Observation(values.get(key, 0), dict(zip(labels, key, strict=True))) for key in seen
        ]


def _register(provider: MeterProvider) -> list[Gauges]:
    running: list[Gauges] = []

    def add(name: str, unit: str, description: str, read: Callable[[Gauges], Any]) -> None:
        def observe(_options: CallbackOptions) -> list[Observation]:
            return [each for beat in running[-1:] for each in read(beat)]

        provider.get_meter(SCOPE).create_observable_gauge(name, [observe], unit, description)

    add("taskq.beat.tick_age", "s", "Since this beat's latest tick ended", Gauges.tick_age)
    for name, (unit, description, *_) in _STORE_GAUGES.items():
        add(name, unit, description, partial(Gauges.from_store, name=name))
    return running
