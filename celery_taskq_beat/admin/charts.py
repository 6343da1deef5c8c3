"""Bar charts, as numbers that a template draws. Widths are percentages, so text never scales."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import count
from typing import NamedTuple

from celery_taskq_beat.model import UNSUCCESSFUL, Fire
from celery_taskq_beat.reports.forecast import Forecast
from celery_taskq_beat.reports.wording import counted, local_time, span
from celery_taskq_beat.timing.zones import zone_named

_FEWEST_COLUMNS = 12
_LABEL_EVERY = 4
_ROUND_SECONDS = (0.02, 0.1, 0.2, 0.5, 1, 2, 4, 10, 20, 30, 60, 120, 240, 600, 1200, 1800, 3600)


class Bar(NamedTuple):
    parts: list[tuple[str, float]]  # from the bottom up: a class, and a share of the height
    title: str
    label: str = ""


class Chart(NamedTuple):
    bars: list[Bar]
    columns: int
    top: str
    middle: str
    summary: str


def of_forecast(forecast: Forecast, zone: str) -> Chart | None:
    hours = forecast.hours
    busiest = max(hours, key=lambda hour: hour.slots + hour.one_offs)
    if not (most := busiest.slots + busiest.one_offs):
        return None

    def number(value: int, noun: str) -> str:
        return f"at least {counted(value, noun)}" if forecast.is_partial else counted(value, noun)

    top, bars = _round_above(most), []
    for position, (start, slots, one_offs) in enumerate(hours):
        parts = [("slots", slots / top), ("one-offs", one_offs / top)]
        title = f"{local_time(start, zone)}: {number(slots, 'slot')}, {number(one_offs, 'one-off')}"
        label = f"{start.astimezone(zone_named(zone)):%H:%M}" * (position % _LABEL_EVERY == 0)
        bars.append(Bar(parts, title, label))
    total = number(sum(hour.slots + hour.one_offs for hour in hours), "fire")
    peak = f"{busiest.start.astimezone(zone_named(zone)):%H:%M %Z}"
    summary = f"{total.capitalize()}. The busiest hour is from {peak}, with {number(most, 'fire')}."
    return Chart(bars, len(bars), f"{top:,}", f"{top // 2:,}", summary)


def lateness(fire: Fire) -> timedelta | None:
    """Until a worker started it."""
    return max(fire.started_at - fire.due_at, timedelta()) if fire.started_at else None


def send_delay(fire: Fire) -> timedelta | None:
    return max(fire.sent_at - fire.due_at, timedelta()) if fire.sent_at else None


def duration(fire: Fire) -> timedelta | None:
    return fire.finished_at - fire.started_at if fire.started_at and fire.finished_at else None


def of_fires(
    fires: Sequence[Fire], measure: Callable[[Fire], timedelta | None], zone: str
) -> Chart | None:
    # A backfill is late on purpose, and would flatten every other bar.
    measured = [(f, None if f.source == "backfill" else measure(f)) for f in reversed(fires)]
    known = sorted(length for _, length in measured if length is not None)
    if not known:
        return None
    longest = known[-1].total_seconds()
    seconds = next((s for s in _ROUND_SECONDS if s >= longest), 0)
    top = timedelta(seconds=seconds or 3600 * _round_above(longest / 3600))
    bars = [
        Bar(
            [("bad" if fire.state in UNSUCCESSFUL else "slots", max(length / top, 0.015))],
            f"{local_time(fire.slot, zone)}: {span(length)}, {fire.state}",
        )
        if length is not None
        else Bar([], f"{local_time(fire.slot, zone)}: {fire.state}")
        for fire, length in measured
    ]
    summary = f"median {span(known[len(known) // 2])}, at most {span(known[-1])}"
    return Chart(bars, max(len(bars), _FEWEST_COLUMNS), span(top), span(top / 2), summary)


def _round_above(value: float) -> int:
    """A round number whose half is whole."""
    rounds = (step * 10**power for power in count() for step in (2, 4, 6, 8, 10, 12, 16))
    return int(next(number for number in rounds if number >= value))
