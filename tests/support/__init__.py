"""What tests and benchmarks share. The fixtures over it are in `tests/conftest.py`.

services   where the shared servers are, and skipping when one is missing
databases  scratch databases
brokers    scratch queues, and raw messages
project    a Celery project on disk, run by real beats, workers and commands
processes  a child process to read, kill, freeze and thaw
servers    servers of a test's own, to stop and freeze
proxy      a TCP proxy that cuts, stalls and delays
launch     runs the suite on MySQL itself, or through PgBouncer
inbox      what beats have sent, by slot
cluster    pytest-celery's nodes, without Docker
waiting    `wait_until`
"""
