"""Benchmarks with real processes, on Linux and the servers that the tests use.

`python -m benchmarks` runs them all, and `python -m benchmarks.burst --help` shows one's options.
"""
