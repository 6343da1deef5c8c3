"""The demo that the README offers."""

import signal
from pathlib import Path

import psutil

DEMO = Path(__file__).parents[2] / "examples" / "quickstart" / "demo.py"


def test_the_demo_runs_its_tasks_and_stops_by_itself(project):
    done = project.run(DEMO, "--seconds=8")

    for line in ("  heartbeat\n", "synced acme up to", "closed auction 42", "succeeded"):
        assert line in done.stdout
    assert "Traceback" not in done.stderr


def test_an_interrupt_stops_the_demo_and_its_processes(project):
    demo = project.spawn("demo", DEMO, "--seconds=600").wait_for_log("  heartbeat\n")
    children = psutil.Process(demo.pid).children(recursive=True)

    demo.send(signal.SIGINT)

    assert demo.wait() == 0
    assert len(children) >= 2
    assert not any(child.is_running() for child in children)
    assert "Traceback" not in demo.log
