"""Whether jobs are running as they should. `status`, the pages and the metrics all ask here."""

from collections import Counter
from dataclasses import replace

from celery import Celery

from celery_taskq_beat.errors import StoreError
from celery_taskq_beat.reports.findings import CHECK_BEAT, START_BEAT, findings
from celery_taskq_beat.reports.following import source_findings
from celery_taskq_beat.reports.status import RECENT, Finding, Status, StoreStatus, read_status
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.store import schema
from celery_taskq_beat.store.engine.link import Link

__all__ = ["CHECK_BEAT", "RECENT", "START_BEAT", "Finding", "Status", "findings_by_kind", "status"]


def status(app: Celery | None = None) -> Status:
    """A store that cannot be used is a problem in the result, and raises nothing."""
    runtime = Runtime.of(app)
    store = StoreStatus(str(runtime.database), "unreachable")
    try:
        state = schema.inspect(runtime.database)
        store = StoreStatus(store.location, state.verdict, state.revision)
        state.require_ready(store.location)
        with runtime.reading() as link:
            found = _assess(runtime, link, has_tasks=False)
    except StoreError as error:
        store = replace(store, state="unreachable") if store.state == "ready" else store
        return Status(store, findings=(Finding("store", "problem", str(error)),))
    return replace(found, store=replace(store, app=found.store.app))


def findings_by_kind(runtime: Runtime, link: Link) -> Counter[tuple[str, ...]]:
    """For the metrics: how many things the findings of each kind and severity are about."""
    counts: Counter[tuple[str, ...]] = Counter()
    for finding in _assess(runtime, link, has_tasks=True).findings:
        counts[finding.kind, finding.severity] += finding.count.value
    return counts


def _assess(runtime: Runtime, link: Link, *, has_tasks: bool) -> Status:
    store = StoreStatus(str(runtime.database), "ready")
    found = read_status(runtime, link, store, has_tasks=has_tasks)
    judged = [*findings(found, runtime), *source_findings(runtime, link)]
    problems_first = sorted(judged, key=lambda each: each.severity)
    return replace(found, findings=tuple(problems_first))
