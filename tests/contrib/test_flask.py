import pytest
from celery import Celery, Task
from flask import Flask, current_app

from celery_taskq_beat import Actor, SingletonCollision, create_schedule
from celery_taskq_beat.testing import ManualBeat


def test_an_actor_runs_in_the_app_context_and_keeps_its_rules():
    web, seen = Flask("shop"), []

    class FlaskTask(Task):
        def __call__(self, *args, **kwargs):
            with web.app_context():
                return self.run(*args, **kwargs)

    app = Celery("shop", task_cls=FlaskTask, broker="memory://", set_as_current=False, fixups=[])

    @app.task(base=Actor, singleton=True, shared=False)
    def report():
        seen.append(current_app.name)

    with ManualBeat(app) as beat:
        create_schedule(report, 60)
        fired = [each for each in beat.advance(seconds=60) if each.actor == report.name]
        with pytest.raises(SingletonCollision):
            report.delay()
        beat.run(*fired)
    assert seen == ["shop"]
