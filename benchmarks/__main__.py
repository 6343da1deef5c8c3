"""Runs every topic, with RedBeat's burst measured once for all of them."""

from benchmarks import burst, factories, once, overlap, scaling, tenants
from benchmarks.harness.report import main

main(burst, once, tenants, factories, overlap, scaling)
