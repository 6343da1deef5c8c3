"""Benchmarks with real processes, on Linux and the servers that the tests use.

`python -m benchmarks` runs all but the soak. `python -m benchmarks.burst` runs one.
Each has `--help`.
"""
