"""What tests and benchmarks share. The fixtures over it are in `tests/conftest.py`.

Servers and processes:
services      where the shared servers are, and skipping when one is missing
databases     scratch databases
brokers       scratch queues, and raw messages
servers       servers of a test's own, to stop and freeze
proxy         a TCP proxy that cuts, stalls and delays
processes     a child process to read, kill, freeze and thaw
launch        runs the suite on MySQL itself, or through PgBouncer

Real beats and workers:
project       a Celery project on disk, whose tasks note their runs through `recording`
deployment    a project's processes, and an app in the test that shares their store
worker_site   a project with the tasks of `worker_tasks`, and fires sent by hand
inbox         what beats have sent, by slot
cluster       pytest-celery's nodes, without Docker
django_beat   a project with the real django-celery-beat
django_site   the tests' Django site, and entries of DATABASES

In the test's own process:
fixtures      the usual manual beat, tasks, publisher and factories
beats         fixtures for other manual beats
manual        small tools for stepping a manual beat
fires         fires written and sent by hand
publishing    messages for a `Publisher`
plans         whether a statement reads through a table
zone_rules    other rules for a time zone

Anywhere:
marks         one database, broker or Celery instead of each
selection     the databases that a run covers, and the order of tests
waiting       `wait_until`
"""
