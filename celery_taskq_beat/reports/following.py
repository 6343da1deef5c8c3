"""What `status` says about django-celery-beat's rows."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from celery_taskq_beat.errors import StoreError, quoted
from celery_taskq_beat.importers.django_source import DjangoSource, is_installed
from celery_taskq_beat.reports.wording import relative
from celery_taskq_beat.rules.owed import ON_TIME
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.settings import FOLLOWED
from celery_taskq_beat.store import followed
from celery_taskq_beat.store.engine.link import Link
from celery_taskq_beat.store.followed import SourceState

_NAMED = 3


class SourceTrouble(NamedTuple):
    is_problem: bool  # Otherwise it is a warning.
    text: str


def troubles(runtime: Runtime, link: Link, now: datetime) -> Iterator[SourceTrouble]:
    if runtime.settings.follow:
        yield from _while_following(link, followed.state(link), now)
    elif is_installed() and (state := followed.state(link)):
        yield from _since_import(runtime, link, state)


def _while_following(
    link: Link, state: SourceState | None, now: datetime
) -> Iterator[SourceTrouble]:
    if state and state.error:
        yield SourceTrouble(
            True, f"{FOLLOWED} cannot be followed, so its changes have no effect. {state.error}"
        )
    elif not (state and state.checked_at and now - state.checked_at < ON_TIME):
        last = state and state.checked_at
        when = f"was last read {relative(last, now)}" if last else "has not been read yet"
        yield SourceTrouble(
            True,
            f"{FOLLOWED} {when}, so its changes have no effect. Check that a beat runs with "
            "taskq_follow, and that Django's database answers.",
        )
    count, first = followed.problems(link, _NAMED)
    for name, reason in first:
        yield SourceTrouble(True, f"The {FOLLOWED} row {quoted(name)} does not run. {reason}")
    if more := count - len(first):
        yield SourceTrouble(True, f"{more:,} more of its rows cannot run. Beat's log names them.")


def _since_import(runtime: Runtime, link: Link, state: SourceState) -> Iterator[SourceTrouble]:
    try:
        source = DjangoSource()
        if source.marker() == state.marker:
            return
        changed = [row for page in source.differences(runtime.database) for row in page]
    except StoreError as error:
        yield SourceTrouble(False, f"{FOLLOWED} cannot be checked for changes. {error}")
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
        yield SourceTrouble(
            True,
            f"Rows of {FOLLOWED} have changed since they were copied, which has no effect here: "
            f'{", ".join(names)}{more}. Set taskq_follow = "{FOLLOWED}", or import again.',
        )
