"""pytest-celery's fixtures, pointed at local servers and processes, so that they need no Docker.

`celery_setup` has a broker, a Redis result backend, a real worker and an app that shares their
store, for each database and broker. `celery_beat` is a real beat beside them. A test module says
what the project declares by overriding `project_source`.
"""

from contextlib import closing

import pytest
from pytest_celery import CeleryTestBackend, CeleryTestBroker, CeleryTestNode, CeleryTestWorker

from tests.support import services
from tests.support.brokers import ScratchBroker
from tests.support.cluster import LocalProcess, LocalServer


@pytest.fixture
def project_source():
    return ""


@pytest.fixture
def celery_broker(broker):
    return CeleryTestBroker(LocalServer(broker.url))


@pytest.fixture
def celery_backend():
    return CeleryTestBackend(LocalServer(services.require("redis")))


@pytest.fixture
def celery_setup_config(celery_setup_config, celery_backend, broker, migrated_url):
    with closing(ScratchBroker(celery_backend.config()["url"])) as results:
        yield celery_setup_config | {
            **broker.settings,
            "result_backend_transport_options": results.settings["broker_transport_options"],
            "taskq_url": migrated_url,
        }


@pytest.fixture
def celery_setup_app(app, celery_setup_config):
    app.conf.update(celery_setup_config)
    return app


@pytest.fixture
def celery_worker(project, project_source, celery_setup_config, celery_setup_app, broker):
    project.write(project_source, **celery_setup_config)
    process = LocalProcess(lambda: project.worker(pool="prefork"), broker.queue())
    return CeleryTestWorker(process, celery_setup_app)


@pytest.fixture
def celery_beat(celery_setup, project):
    return CeleryTestNode(LocalProcess(project.beat), celery_setup.app)


@pytest.fixture
def celery_broker_cluster_config(celery_broker_cluster):
    """pytest-celery's own would hide a missing server in CI behind a default URL."""
    return celery_broker_cluster.config()


@pytest.fixture
def celery_backend_cluster_config(celery_backend_cluster):
    return celery_backend_cluster.config()
