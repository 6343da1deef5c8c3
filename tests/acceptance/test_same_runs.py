"""A fire runs each task body as often as `.delay()` does on a worker without this package."""

import random
from collections import Counter

import pytest
from celery import chain, chord, group

from celery_taskq_beat.model import UNFINISHED
from tests.support.waiting import wait_until
from tests.support.worker_site import shared_site

PROGRAMS = 60
SOURCE = """
from celery import chain, group
from celery.signals import worker_init
from kombu import Exchange, Queue, binding

SIDE = os.environ["SIDE"]
if SIDE == "plain":
    assert worker_init.disconnect(dispatch_uid="celery_taskq_beat.worker")

home = f"{app.conf.control_exchange}.{SIDE}"
topic = Exchange(f"{home}.topic", "topic", auto_delete=True)
app.conf.task_default_queue = home
app.conf.task_queues = [Queue(home, routing_key=home)] + [
    Queue(f"{home}.{n}", [binding(topic, f"one{n}"), binding(topic, "both")]) for n in (1, 2)
]


def route(key):
    return {"exchange": topic.name, "routing_key": key} if key else {}


def signature_of(node):
    if "kind" not in node:
        return act.si(node).set(**route(node["route"]))
    *parts, last = map(signature_of, node["parts"])
    if node["kind"] == "chord":
        return chord(parts, last)
    return {"chain": chain, "group": group}[node["kind"]](*parts, last)


@app.task(name="act", bind=True, max_retries=None)
def act(self, node):
    record(side=SIDE, label=node["label"], args=None, headers=None)
    for how, then in node["steps"]:
        if how in ("child", "heir"):
            headers = self.request.headers if how == "heir" else None
            signature_of(then).apply_async(headers=headers)
        elif how == "resend":
            self.signature_from_request(args=[then]).apply_async()
        elif how == "replace":
            return self.replace(signature_of(then))
        elif how in ("fail", "ignore"):
            raise {"fail": KeyError, "ignore": Ignore}[how]
        else:
            self.request.retries += {"uncounted": -1, "leap": 5}.get(how, 0)
            self.request.retries *= how != "reset"
            self.retry(args=[then], countdown=0, throw=how != "quiet")
"""
SENDS = ("child", "heir", "resend", "quiet")
RETRIES = ("retry", "uncounted", "leap", "reset")


class Author:
    """Writes a program: tasks with a label each, and the steps that they take."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._labels = (f"{seed}.{number}" for number in range(10_000))

    def task(self, depth, routes=(None, None, None, "one1", "both")):
        pick, steps = self._random.choice, []
        if depth:
            steps += [(pick(SENDS), self.task(depth - 1)) for _ in range(pick((0, 1, 2)))]
            how = pick((*RETRIES, "replace", "replace", "fail", "ignore", None, None))
            steps += [(how, self.any(depth - 1) if how == "replace" else self.task(depth - 1))]
        return self._node(pick(routes), [step for step in steps if step[0]])

    def any(self, depth):
        kind = self._random.choice(("task", "task", "chain", "group", "chord"))
        if kind == "task":
            return self.task(depth)
        if kind == "chord":
            return {"kind": kind, "parts": [self._retrying() for _ in range(3)]}
        return {"kind": kind, "parts": [self.task(min(depth, 1)) for _ in range(2)]}

    def _retrying(self):
        """Celery's own result is a race where a chord's task ends more than once."""
        return self._node(None, [(self._random.choice(RETRIES), self._node(None, []))])

    def _node(self, route, steps):
        return {"label": next(self._labels), "route": route, "steps": steps}


def is_well_defined(node, in_chord=False):
    """Celery makes a chord of a group that replaces a task, and counts each end of its tasks."""
    if "kind" in node:
        return all(is_well_defined(part, in_chord) for part in node["parts"])
    if in_chord and (node["route"] == "both" or {"resend", "quiet"} & dict(node["steps"]).keys()):
        return False
    for how, then in node["steps"]:
        is_chord = how == "replace" and then.get("kind") == "group"
        if not is_well_defined(then, is_chord or (in_chord and how not in ("child", "heir"))):
            return False
    return True


@pytest.fixture
def site(tmp_path):
    with shared_site(tmp_path, "postgresql", "rabbitmq", backend="redis", source=SOURCE) as site:
        yield site


def test_a_generated_mix_runs_as_often_as_without_the_package(site):
    project, programs = site.project, [Author(seed).any(2) for seed in range(PROGRAMS)]
    programs = [program for program in programs if is_well_defined(program)]
    workers = [
        project.worker(pool="prefork", env={"SIDE": side}, wait=False) for side in ("plain", "fire")
    ]
    for side, worker in zip(("plain", "fire"), workers, strict=True):
        site.broker.queue(side), site.broker.queue(f"{side}.1"), site.broker.queue(f"{side}.2")
        worker.wait_for_log(" ready.")

    send = f"for program in {programs!r}:\n    signature_of(program).delay()"
    project.python(send, env={"SIDE": "plain"})
    fires = [fire_of(site, program) for program in programs]

    def counts(side):
        return Counter(run.label for run in project.runs(side=side))

    def is_quiet():
        before = len(project.runs())
        site.wait_for(site.fire("add", options={"queue": site.broker.queue("fire")}), "succeeded")
        return len(project.runs()) == before + 1 and not any(map(is_busy, workers))

    wait_until(lambda: counts("fire") and is_quiet() and is_quiet(), "all to end", interval=1)
    assert counts("fire") == counts("plain")
    assert counts("plain").total() > 300 and max(counts("plain").values()) >= 4
    assert [fire for fire in fires if site.row(fire).state in UNFINISHED] == []


def is_busy(worker):
    log = worker.log
    ends = ("] succeeded", "] retry", "] raised", "] ignored", "] is dropped")
    return log.count("] received") > sum(map(log.count, ends))


def fire_of(site, program):
    """Sends it twice, as beat may."""
    home = site.broker.queue("fire")

    def options(node):
        key = node["route"]
        return {"exchange": f"{home}.topic", "routing_key": key} if key else {"queue": home}

    if "kind" not in program:
        return site.send(site.add("act", program, options=options(program)), 1, 2)
    *parts, last = (site.s("act", [p], immutable=True, **options(p)) for p in program["parts"])
    canvases = {"chord": chord(parts, last), "chain": chain(*parts, last)}
    return site.send(site.add(canvases.get(program["kind"]) or group(*parts, last)), 1, 2)
