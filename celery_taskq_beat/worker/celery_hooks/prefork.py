"""Does for a fire's job in the prefork pool what the event loop does late, or not at all."""

from typing import Any

from billiard.pool import EX_RECYCLE


def write_at_once(pool: Any, hub: Any) -> None:
    """Gives the next job to an idle process, which saves the loop a turn."""
    processes = pool._pool
    if idle := processes._all_inqueues - processes._busy_workers - processes._active_writes:
        hub.consolidate_callback([idle.pop()])


def never_started(job: Any) -> bool:
    """Whether it is certain that no process has run the job, or is about to.

    A process that has done its `max_tasks_per_child` is still given a job, and exits without it.
    """
    process = job._write_to
    return not job._accepted and (process is None or process.exitcode == EX_RECYCLE)


def keep_if_running(job: Any) -> bool:
    """Without its broker, Celery forgets jobs that it has not seen start, and before 5.6 all jobs.

    This puts back one whose result may still come, and drops any other.
    """
    process = job._write_to
    if job._worker_lost or (process and process._is_alive()):
        job._cache[job._job] = job
        return True
    job.discard()
    return False


def read_results(pool: Any, job: Any) -> None:
    """Takes in what the job's process has said, as the event loop would."""
    process = job._write_to
    if pool._pool is None or process is None or process.outq._reader.closed:
        return
    results, reader, ended = pool._pool._result_handler, process.outq._reader, set[int]()
    while not ended and reader.poll(0):
        results._flush_outqueue(
            reader.fileno(), ended.add, results.fileno_to_outq, results.on_state_change
        )
