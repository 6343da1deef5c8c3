"""Turns another scheduler's entries into the rows that would carry on from them."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from celery_taskq_beat.errors import InvalidInput, quoted
from celery_taskq_beat.fires.calls import call_of, check_arguments
from celery_taskq_beat.importers.records import (
    ImportReport,
    ImportResult,
    IncomingRows,
    IncomingSchedule,
    Item,
    OnProgress,
    PeerEntry,
    tag_of,
)
from celery_taskq_beat.model import Call, values
from celery_taskq_beat.model.ids import fire_ids
from celery_taskq_beat.model.rows import Definition, Identity, OneOffRow, ScheduleRow
from celery_taskq_beat.rules import edits, reconcile
from celery_taskq_beat.rules.owed import timing_of
from celery_taskq_beat.rules.retiming import INTERVALS
from celery_taskq_beat.runtime import Runtime
from celery_taskq_beat.schedules.declarations import Declarations, declared_name, entries_of
from celery_taskq_beat.schedules.definitions import DefinitionBuilder
from celery_taskq_beat.schedules.spec import CronScheduleSpec
from celery_taskq_beat.store.engine.bulk import CHUNK
from celery_taskq_beat.timing.slots import last_slot, next_slot

_CLEANUP = "celery.backend_cleanup"
_ANY_INTERVAL = timedelta(days=1)  # for a timing that its bounds narrow to one instant


class Preparer:
    def __init__(
        self,
        runtime: Runtime,
        report: ImportReport,
        now: datetime,
        declarations: Declarations | None = None,
    ) -> None:
        self._runtime = runtime
        self._report = report
        self._now = now
        self._cargo = IncomingRows()
        self._builder = DefinitionBuilder(runtime)
        self._task_ids = fire_ids(now)
        self._tags = (tag_of(report.source),)
        self._seen: set[Identity] = set()
        self._actors: set[str] = set()
        self._declared = (declarations or Declarations(runtime)).by_identity
        # The other schedulers know an entry by its name alone, whichever task it had.
        self._in_beat_schedule = {
            entry.name: entry.given.get("task") if isinstance(entry.given, dict) else None
            for entry in entries_of(runtime.app, {})
        }

    def prepare(self, entries: Sequence[PeerEntry], on_progress: OnProgress) -> IncomingRows:
        for number, entry in enumerate(entries, 1):
            try:
                self._add(entry)
            except InvalidInput as error:
                self._set_aside(entry, str(error))
            if number % CHUNK == 0 or number == len(entries):
                on_progress("Checking", number, len(entries))
        self._report.warn_of_unknown(self._actors, self._runtime.app.tasks)
        return self._cargo

    def decide(self, entry: PeerEntry) -> IncomingSchedule | OneOffRow | str:
        """What carries on from the entry, or why nothing need. It raises if nothing can."""
        name = declared_name(entry.name, {"task": entry.actor})
        actor = self._in_beat_schedule.get(name, entry.actor)
        identity = (str(getattr(actor, "name", actor)), name)
        if identity in self._declared and (entry.counts_from or not entry.problem):
            return self._mirrored(entry, identity)
        if name in self._in_beat_schedule and identity not in self._declared:
            raise InvalidInput("Its entry in beat_schedule is invalid: see `taskq sync --dry-run`.")
        if entry.name == entry.actor == _CLEANUP:
            return "Beat adds this by itself where it is needed."
        if entry.obsolete:
            return entry.obsolete
        if entry.problem:
            raise InvalidInput(entry.problem)
        if entry.run_at:
            return self._one_off(entry, entry.run_at)
        return self._own(entry, self._definition(entry, entry.when))

    def single_slot(self, entry: PeerEntry, run_at: datetime) -> IncomingSchedule:
        """A one-off as a schedule, which unlike a one-off can be disabled and skipped."""
        bounds = {"start_at": run_at, "end_at": run_at, "max_runs": 1}
        definition = self._definition(replace(entry, options=entry.options | bounds), _ANY_INTERVAL)
        row = self._switched(ScheduleRow.new(definition, self._now, anchor=run_at), entry)
        return IncomingSchedule(edits.resumed(row, run_at - timedelta.resolution), "peer")

    def _add(self, entry: PeerEntry) -> None:
        found = self.decide(entry)
        if isinstance(found, str):
            self._set_aside(entry, found, obsolete=True)
        elif isinstance(found, OneOffRow):
            self._cargo.one_offs.append(found)
        else:
            self._add_schedule(found)
            self._cargo.withdrawn += [entry.name] if entry.run_at and found.origin == "peer" else []

    def _set_aside(self, entry: PeerEntry, reason: str, *, obsolete: bool = False) -> None:
        item: Item = "one-off" if entry.run_at else "schedule"
        outcome: ImportResult = "obsolete" if obsolete else "left out"
        self._report.add(item, str(entry.actor), entry.name, outcome, reason)
        if entry.run_at and obsolete:
            self._cargo.withdrawn.append(entry.name)

    def _add_schedule(self, arrival: IncomingSchedule) -> None:
        if arrival.row.identity in self._seen:
            raise InvalidInput("An earlier row has the same task and name. Keep one of them.")
        self._seen.add(arrival.row.identity)
        self._cargo.schedules.append(arrival)

    def _one_off(self, entry: PeerEntry, run_at: datetime) -> IncomingSchedule | OneOffRow | str:
        end_at = entry.options["end_at"]
        if end_at and end_at < max(run_at, self._now):
            return "It has expired."
        if entry.enabled:
            call = self._call(self._spec(entry, _ANY_INTERVAL))
            return OneOffRow(
                values.key("name", entry.name), call.actor, run_at, run_at,
                next(self._task_ids), None, None, self._tags, self._runtime.codec.encode(call),
            )  # fmt: skip
        if run_at <= self._now:
            return "It has run, or was disabled until too late."
        return self.single_slot(entry, run_at)

    def _spec(self, entry: PeerEntry, when: object) -> CronScheduleSpec:
        options = {"catch_up": "latest", **entry.options}
        return CronScheduleSpec(entry.actor, when, name=entry.name, tags=self._tags, **options)

    def _call(self, spec: CronScheduleSpec) -> Call:
        app, given = self._runtime.app, (spec.args, spec.static_payload, spec.options)
        call = call_of(app, values.key("task", spec.actor), *given, may_be_remote=True)
        check_arguments(app, call)
        self._actors.add(call.actor)
        return call

    def _definition(self, entry: PeerEntry, when: object) -> Definition:
        spec = self._spec(entry, when)
        call = self._call(spec)
        definition = self._builder.define(spec, call, self._runtime.codec.encode(call))
        return definition._replace(kind="crontab") if entry.needs_both_days else definition

    def _own(self, entry: PeerEntry, definition: Definition) -> IncomingSchedule:
        row = ScheduleRow.new(definition, self._now)
        if row.kind in (*INTERVALS, "rrule"):
            row = row._replace(anchor=entry.counts_from or row.start_at or self._now)
        return IncomingSchedule(self._continued(row, entry), "peer", entry.counts_from)

    def _mirrored(self, entry: PeerEntry, identity: Identity) -> IncomingSchedule:
        declared = {identity: self._declared[identity]}
        row = reconcile.changes(declared, {}, self._now, revert_auto_disables=False).created[0]
        for bound in ("end_at", "max_runs"):  # The other scheduler kept these beside the code's.
            if (value := entry.options.get(bound)) and not getattr(row, bound):
                self._report.warnings.append(
                    f"{quoted(entry.name)} is declared in code, which lacks its {bound} of "
                    f"{value}. Add {bound!r} to the declaration."
                )
        return IncomingSchedule(self._continued(row, entry), "code", entry.counts_from)

    def _continued(self, row: ScheduleRow, entry: PeerEntry) -> ScheduleRow:
        """The row owing the slot that the other scheduler would have run next."""
        after = entry.counts_from
        if after and row.kind in (*INTERVALS, "local"):
            row = row._replace(anchor=after)
            if row.start_at and _waits_for_start(row, row.start_at, after, entry.has_run):
                row = row._replace(anchor=row.start_at)
        if entry.is_due and row.kind != "local":
            latest = last_slot(timing_of(row), self._now)
            after = latest and latest - timedelta.resolution
        if row.end_at and row.end_at < self._now and row.kind != "rrule":
            after = self._now  # It has expired, and so would its message have.
        if entry.has_run:
            row = row._replace(last_fired_at=entry.counts_from)
        return edits.resumed(self._switched(row, entry), after or self._now)

    def _switched(self, row: ScheduleRow, entry: PeerEntry) -> ScheduleRow:
        if entry.enabled:
            return row
        note = f"It was disabled in {self._report.source}."
        return row._replace(disabled_by="operator", disabled_note=note)


def _waits_for_start(row: ScheduleRow, start_at: datetime, after: datetime, has_run: bool) -> bool:
    """An interval that comes due before its start time runs at that time, and counts from it."""
    following = next_slot(timing_of(row._replace(start_at=None)), after)
    return not has_run or (following is not None and following < start_at)
