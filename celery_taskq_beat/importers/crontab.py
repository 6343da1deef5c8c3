"""Reads a crontab file whose commands are task names."""

import re

from celery import Celery

from celery_taskq_beat.errors import InvalidInput, nearest, quoted
from celery_taskq_beat.importers.records import PeerContents, PeerEntry, read_file
from celery_taskq_beat.timing.parsing import app_timezone, read_timezone, read_when

_MAX_SIZE = 16 * 2**20
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)\s*=\s*(.*)")
_LINE_END = re.compile(r"\r\n?|\n")  # `splitlines` would also end a comment at a form feed
_COMMENT = re.compile(r"(?:^|\s)#.*")


def read(app: Celery, location: str | None) -> PeerContents:
    # Cron reads bytes, so comments and variables may be in any encoding.
    text = read_file(location, _MAX_SIZE).decode(errors="replace").replace("\ufeff", "")
    if "\0" in text:
        raise InvalidInput(f"{location} is not UTF-8 text. Save it as UTF-8.")
    entries: list[PeerEntry] = []
    warnings: list[str] = []
    zone = None
    for number, whole in enumerate(_LINE_END.split(text), 1):
        line = _COMMENT.sub("", whole).strip()
        if assignment := _ASSIGNMENT.fullmatch(line):
            variable, value = assignment[1].upper(), assignment[2].strip("\"' ")
            if variable == "CRON_TZ":
                zone = _zone(value, number)
            elif variable == "TZ":
                warnings.append(f"Line {number}: TZ does not set the zone of times. Use CRON_TZ.")
        elif line:
            entries.append(_entry(app, line, number, zone))
    if any(not entry.problem and not entry.options["timezone"] for entry in entries):
        warnings.append(f"Lines with no CRON_TZ above them run in {app_timezone(app)}.")
    return PeerContents(str(location), entries, tuple(warnings))


def _zone(value: str, number: int) -> str | None:
    try:
        return read_timezone(value) if value else None
    except InvalidInput as error:
        raise InvalidInput(f"Line {number}: {error}") from None


def _entry(app: Celery, line: str, number: int, zone: str | None) -> PeerEntry:
    words = line.split()
    fields = words[: 1 if line.startswith("@") else 5]
    command = words[len(fields) :]
    entry = PeerEntry(f"line {number}", command[0] if len(command) == 1 else "")
    with entry.noting_problems():
        if "\ufffd" in line:
            raise InvalidInput("It is not UTF-8 text. Save the file as UTF-8.")
        if fields[0].lower() == "@reboot":
            raise InvalidInput("@reboot is not a time. Send the task from Celery's beat_init.")
        if len(command) != 1:
            # The line is not repeated, because a shell command may hold a password.
            raise InvalidInput(
                "It is not five time fields and then a task's name. Write it like "
                "'0 9 * * 1 proj.tasks.report', with no user, seconds, arguments or shell."
            )
        if entry.actor not in app.tasks:
            raise InvalidInput(
                f"The app has no task {quoted(entry.actor)}.{nearest(entry.actor, app.tasks)}"
            )
        kind, entry.when = read_when(" ".join(fields))
        if kind != "cron":
            raise InvalidInput(f"{quoted(' '.join(fields))} is not a cron expression.")
        # Cron takes either day field only if neither starts with a star.
        days = fields[2::2]
        entry.needs_both_days = "*" not in days and any(day.startswith("*") for day in days)
        entry.options = {"timezone": zone, "catch_up": None}
        entry.name = f"{entry.when} {zone}" if zone else entry.when
    return entry
