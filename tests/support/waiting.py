"""Waiting on a condition: `runs = wait_until(project.runs, "a task to run")`."""

import time


def wait_until(condition, what="the condition", *, timeout=60, interval=0.05):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout} s for {what}.")
        time.sleep(interval)
    return value
