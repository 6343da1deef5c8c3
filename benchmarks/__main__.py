"""Runs every topic but the soak, with RedBeat's burst measured once for all of them."""

from benchmarks import (
    backlogs,
    burst,
    calendars,
    calls,
    changes,
    factories,
    following,
    guard,
    health,
    importing,
    once,
    overlap,
    pages,
    scaling,
    syncing,
    telemetry,
    tenants,
)
from benchmarks.harness.report import main

main(
    burst,
    once,
    tenants,
    calendars,
    factories,
    overlap,
    scaling,
    syncing,
    guard,
    pages,
    health,
    importing,
    following,
    telemetry,
    calls,
    changes,
    backlogs,
)
