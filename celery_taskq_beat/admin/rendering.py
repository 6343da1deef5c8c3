"""The templates, and the words that they may use. Everything is escaped."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, cast

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from celery_taskq_beat.admin import charts
from celery_taskq_beat.model import UNSUCCESSFUL, SkipReason
from celery_taskq_beat.model.rows import ScheduleRow
from celery_taskq_beat.model.values import printable
from celery_taskq_beat.reports import why_not, wording
from celery_taskq_beat.reports.overview import SlotResult
from celery_taskq_beat.rules.owed import ON_TIME
from celery_taskq_beat.timing.descriptions import describe

_TONES = {
    "good": "enabled succeeded",
    "bad": "failed lost failing overdue auto-disabled",
    "warn": "retrying expired revoked unsent",
    "busy": "sent running pending",
}
_TONE_OF = {state: tone for tone, states in _TONES.items() for state in states.split()}


def _shown(value: object) -> object:
    """Makes control characters visible: a right-to-left override could disguise a name."""
    if not isinstance(value, str) or isinstance(value, Markup) or value.isprintable():
        return value
    return "\n".join(map(printable, value.replace("\r\n", "\n").split("\n")))


def _with_code(text: str) -> Markup:
    """Sets what a message has between backticks as code."""
    pieces = str(_shown(text)).split("`")
    if len(pieces) % 2 == 0:
        pieces = ["`".join(pieces)]
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(it) if n % 2 else it for n, it in enumerate(pieces))


def _why_in_brief(row: ScheduleRow, outcomes: Sequence[SlotResult]) -> str | None:
    """What a row of the list can tell without reading more."""
    if row.consecutive_failures and not row.retired and row.disabled_by in (None, "auto"):
        return row.last_fire_error
    if stopped := why_not.why_stopped(row):
        return stopped
    if row.held:
        return "Held until its previous fire ends."
    if row.deferred_at:
        return "Deferred: no tick has had time for its payload factory."
    for last in outcomes[-1:]:
        if not last.was_fired:
            return f"Skipped a slot: {why_not.SKIP_REASONS[cast(SkipReason, last.result)]}."
        if last.result in UNSUCCESSFUL:
            return f"Its last fire {'failed' if last.result == 'failed' else 'was lost'}."
    return None


_environment = Environment(
    loader=PackageLoader("celery_taskq_beat.admin"),
    autoescape=True,
    finalize=_shown,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.filters |= {
    "local": wording.local_time,
    "relative": wording.relative,
    "span": wording.span,
    "counted": wording.counted,
    "seconds": lambda seconds: wording.span(timedelta(seconds=seconds)),
    "tone": lambda state: _TONE_OF.get(state, "idle"),
    "with_code": _with_code,
    "lateness": charts.lateness,
    "duration": charts.duration,
}
_environment.globals |= {
    "describe": describe,
    "options_in_words": wording.options_in_words,
    "calendar_warning": wording.calendar_warning,
    "label": wording.schedule_label,
    "why_in_brief": _why_in_brief,
    "skip_in_words": why_not.skip_in_words,
    "SKIP_REASONS": why_not.SKIP_REASONS,
    "UNSUCCESSFUL": UNSUCCESSFUL,
    "ON_TIME": ON_TIME,
}


def render(template: str, values: Mapping[str, Any]) -> str:
    return _environment.get_template(f"{template}.html").render(values)
