"""The counters and histograms, which follow from each `Activity`."""

from collections import Counter
from functools import lru_cache
from typing import TYPE_CHECKING

from celery_taskq_beat.model import UNSUCCESSFUL
from celery_taskq_beat.model.events import Activity, Event, FinishedFire
from celery_taskq_beat.rules.claims import SUPPRESSIONS
from celery_taskq_beat.telemetry.providers import SCOPE

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600)
_RUN_SECONDS = (0.01, 0.1, 0.5, 1, 5, 10, 30, 60, 300, 900, 1800, 3600, 4 * 3600, 12 * 3600)
_REASONS = {event: reason for reason, event in SUPPRESSIONS.items()}
_BACKPRESSURE = ("singleton", "max_pending")


class Meters:
    def __init__(self, provider: "MeterProvider") -> None:
        meter = provider.get_meter(SCOPE)
        counter = meter.create_counter
        self._fires = counter("taskq.cron.fires", "{fire}", "Fires that the broker has taken")
        self._failures = counter(
            "taskq.cron.fire_failures", "{failure}", "Failed tries to make or send a fire"
        )
        self._deferrals = counter(
            "taskq.cron.budget_deferrals", "{deferral}", "Slots put off for want of factory time"
        )
        self._skipped = counter("taskq.cron.skipped_slots", "{slot}", "Slots that did not fire")
        self._contention = counter(
            "taskq.cron.lock_contention", "{claim}", "Claims lost to another beat or to an edit"
        )
        self._backpressure = counter(
            "taskq.backpressure.errors", "{error}", "Fires stopped by a singleton or a cap"
        )
        self._lateness = meter.create_histogram(
            "taskq.cron.lateness",
            "s",
            "From when a fire was due until its claim",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        self._runs = counter("taskq.runs", "{run}", "Fires that have finished, by their state")
        self._run_duration = meter.create_histogram(
            "taskq.run.duration",
            "s",
            "From a fire's first start until its end",
            explicit_bucket_boundaries_advisory=_RUN_SECONDS,
        )
        self._queue_wait = meter.create_histogram(
            "taskq.run.queue_wait",
            "s",
            "From a fire's first send until its first start",
            explicit_bucket_boundaries_advisory=_RUN_SECONDS,
        )
        self.tick_duration = meter.create_histogram(
            "taskq.beat.tick_duration",
            "s",
            "The time that a tick took, without its sleep",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )

    def record(self, activity: Activity) -> None:
        for (actor, source), count in Counter((f.actor, f.source) for f in activity.fired).items():
            self._fires.add(count, {"actor": actor, "source": source})
        if activity.at:
            for fire in activity.fired:
                if fire.source in ("schedule", "once"):  # A backfill's slots are old on purpose.
                    late = max(0.0, (activity.at - fire.due_at).total_seconds())
                    self._lateness.record(late, {"actor": fire.actor})
        for actor, count in Counter(activity.lost_claims).items():
            self._contention.add(count, {"actor": actor})
        for event in activity.events:
            self._count(event)
        self._count_runs(activity.finished)

    def _count_runs(self, finished: list[FinishedFire]) -> None:
        ends = Counter((fire.actor, fire.state.value) for fire in finished)
        for (actor, outcome), count in ends.items():
            self._runs.add(count, {"actor": actor, "outcome": outcome})
        for actor in {actor for actor, _ in ends}:
            # A series starts at 0, or Prometheus would not see its first increase.
            for state in UNSUCCESSFUL:
                self._runs.add(0, {"actor": actor, "outcome": state.value})
        for fire in finished:
            # A lost run's end is unknown. If it turns up after all, it is measured then.
            if fire.started_at and fire.finished_at and fire.state != "lost":
                labels = {"actor": fire.actor}
                took = fire.finished_at - fire.started_at
                waited = fire.started_at - (fire.sent_at or fire.started_at)
                self._run_duration.record(max(0.0, took.total_seconds()), labels)
                self._queue_wait.record(max(0.0, waited.total_seconds()), labels)

    def _count(self, event: Event) -> None:
        labels = {"actor": event.actor}
        if event.event == "cron fire failed":
            self._failures.add(1, labels)
        elif event.event == "cron-fire-budget-deferred":
            self._deferrals.add(1, labels)
        elif reason := _REASONS.get(event.event):
            if slots := event.details.get("skipped_slots"):
                self._skipped.add(slots, labels | {"reason": reason})
            if reason in _BACKPRESSURE:
                self._backpressure.add(1, labels | {"kind": reason})


meters_of = lru_cache(maxsize=4)(Meters)
