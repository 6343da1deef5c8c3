"""What `status` says about django-celery-beat's rows."""

import sys
from collections.abc import Iterator
from datetime import datetime

from celery_taskq_beat.errors import quoted
from celery_taskq_beat.model import values
from celery_taskq_beat.reports.status import Finding
from celery_taskq_beat.reports.wording import counted, relative, sentence
from celery_taskq_beat.rules.owed import ON_TIME
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.settings import FOLLOWED
from celery_taskq_beat.store import followed
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.followed import SourceState
from celery_taskq_beat.store.reports.health import Count
from celery_taskq_beat.threads import close_django_connections

_NAMED = 3
_RETIRED = "Its entry has left beat_schedule. Delete the row, or save it to have it run."


def source_findings(runtime: Runtime, link: Link) -> Iterator[Finding]:
    if runtime.settings.follow:
        yield from _while_following(link, followed.state(link), link.now())
    elif "django_celery_beat" in sys.modules and (state := followed.state(link)):
        yield from _since_import(runtime, link, state)


def _while_following(link: Link, state: SourceState | None, now: datetime) -> Iterator[Finding]:
    if state and state.error:
        yield Finding(
            "source_unread",
            "problem",
            f"{FOLLOWED} cannot be followed, so its changes have no effect. {state.error}",
        )
    elif not (state and state.checked_at and now - state.checked_at < ON_TIME):
        last = state and state.checked_at
        when = f"was last read {relative(last, now)}" if last else "has not been read yet"
        yield Finding(
            "source_unread",
            "problem",
            f"{FOLLOWED} {when}, so its changes have no effect. Check that a beat runs with "
            "taskq_follow, and that Django's database answers.",
        )
    count, first = followed.problems(link, _NAMED)
    if count:
        reasons = " ".join(
            f"{quoted(name)}: {sentence(reason or _RETIRED)}" for name, reason in first
        )
        more = " Beat's log has the others." if count > len(first) else ""
        text = f"{counted(count, 'row')} of {FOLLOWED} cannot run. {reasons}{more}"
        yield Finding("source_rows", "problem", text, Count(count))


def _since_import(runtime: Runtime, link: Link, state: SourceState) -> Iterator[Finding]:
    from celery_taskq_beat.importers.django_source import DjangoSource, is_installed

    if not is_installed():
        return
    try:
        source = DjangoSource()
        if source.marker() == state.marker:
            return
        changed = [row for page in source.differences(runtime.database) for row in page]
    except Exception as error:  # Django's own too, as when a test forbids the database.
        close_django_connections()
        text = f"{FOLLOWED} cannot be checked for changes. {values.cause(error)}"
        yield Finding("source_unread", "warning", text)
        return
    known = followed.by_id(link, [row.id for row in changed[:_NAMED]])
    names = [
        f"{quoted(known[id_].name)} (deleted)"
        if name is None
        else f"{quoted(name)} ({'edited' if id_ in known else 'new'})"
        for id_, name in changed[:_NAMED]
    ]
    if names:
        more = f", and {len(changed) - len(names):,} more" if changed[_NAMED:] else ""
        yield Finding(
            "source_changed",
            "problem",
            f"Rows of {FOLLOWED} have changed since they were copied, which has no effect here: "
            f'{", ".join(names)}{more}. Set taskq_follow = "{FOLLOWED}", or import again.',
            Count(len(changed)),
        )
