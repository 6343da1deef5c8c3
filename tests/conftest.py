"""Fixtures for every test. `tests/support/` says how to use what they return.

A test that takes `store_url`, `migrated_url` or `database` runs on each database, and one that
takes `broker_url` or `broker` on each broker. To choose fewer, use `tests.support.marks`, or
parametrize `store_kind` or `broker_kind`. Those in `tests/store`, and those marked `each_driver`,
also run on psycopg2 and mysqlclient.
"""

import gc
import shutil
from contextlib import ExitStack, closing
from functools import cache

import pytest
from celery import Celery, _state
from kombu.transport import memory
from sqlalchemy import make_url

from tests.support import services
from tests.support.brokers import BROKERS, ScratchBroker
from tests.support.databases import (
    DATABASES,
    ReusedStore,
    drop_database,
    migrate,
    opened,
    scratch_database,
    through_second_driver,
)
from tests.support.project import Project
from tests.support.proxy import Proxy
from tests.support.servers import SERVERS

pytest_plugins = ["tests.support.fixtures", "tests.support.selection"]

LOG_TAIL = 6000


@pytest.fixture(params=DATABASES)
def store_kind(request):
    return request.param


@pytest.fixture
def through_driver(request, store_kind):
    """Makes a URL name the driver that the test is to run on."""
    is_second = getattr(request, "param", None) == "second_driver"
    return lambda url: through_second_driver(store_kind, url) if is_second else url


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    test = metafunc.definition
    is_wanted = test.get_closest_marker("each_driver") or test.nodeid.startswith("tests/store/")
    if is_wanted and "through_driver" in metafunc.fixturenames:
        metafunc.parametrize("through_driver", ["first_driver", "second_driver"], indirect=True)


def pytest_collection_finish():
    """Each full garbage collection walks thousands of collected tests, so have fewer."""
    gc.set_threshold(20_000)


@pytest.fixture
def store_url(store_kind, through_driver, tmp_path):
    """An empty database of the test's own. SQLite's file does not exist yet."""
    if store_kind == "sqlite":
        yield f"sqlite:///{tmp_path}/empty.sqlite3"
    else:
        with scratch_database(store_kind) as url:
            yield through_driver(url)


@pytest.fixture
def migrated_url(store_kind, through_driver, tmp_path, _migrated_file, _reused_store):
    """A migrated store with no rows, cheaply. Row ids need not start at 1.

    Later tests get the same tables, so a test that alters them takes `store_url` instead.
    """
    if store_kind == "sqlite":
        return f"sqlite:///{shutil.copy(_migrated_file, tmp_path)}"
    store = _reused_store(store_kind)
    store.clear()
    return through_driver(store.url)


@pytest.fixture
def database(migrated_url):
    with opened(migrated_url) as database:
        yield database


@pytest.fixture
def no_django_leftovers(store_kind, store_url):
    """A run of Django's tests that fails may leave its test databases."""
    yield
    for clone in ("", "_1", "_2") if store_kind != "sqlite" else ():
        drop_database(store_kind, f"test_{make_url(store_url).database}{clone}")


@pytest.fixture
def app(tmp_path, monkeypatch):
    """A new app on `memory://` with no `taskq_url`, current during the test, in an empty folder."""
    for variable in ("TASKQ_URL", "CELERY_BROKER_URL", "CELERY_RESULT_BACKEND"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.chdir(tmp_path)
    app = Celery("proj", broker="memory://", set_as_current=False, fixups=[])
    monkeypatch.setattr(_state._tls, "current_app", app)
    yield app
    if runtime := getattr(app, "_taskq_runtime", None):
        runtime.uninstall()
    app.close()
    # The memory transport's queues belong to the process.
    memory.Channel.queues.clear()
    memory.Transport.global_state.clear()


@pytest.fixture(params=BROKERS)
def broker_kind(request):
    return request.param


@pytest.fixture
def broker_url(broker_kind):
    """A shared server's URL. Send to it through the queues of `broker`."""
    return services.require(broker_kind)


@pytest.fixture
def broker(broker_url):
    """A `ScratchBroker`: `app.conf.update(broker.settings)`, then `broker.drain()`."""
    with closing(ScratchBroker(broker_url)) as broker:
        yield broker


@pytest.fixture
def project(request, tmp_path):
    """A `Project`. Its processes' logs are shown if the test fails."""
    with closing(Project(tmp_path / "project")) as project:
        request.node.stash[_PROJECT] = project
        yield project


@pytest.fixture
def own_server():
    """`own_server("postgresql")` starts a `Server`; also "mysql", "redis" and "rabbitmq"."""
    with ExitStack() as stack:
        yield lambda kind, **options: stack.enter_context(SERVERS[kind](**options))


@pytest.fixture
def proxy_to():
    """`proxy_to(url)` starts a `Proxy` before that server."""
    with ExitStack() as stack:
        yield lambda url, **options: stack.enter_context(closing(Proxy(url, **options)))


@pytest.fixture(scope="session")
def _migrated_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("template") / "migrated.sqlite3"
    migrate(f"sqlite:///{file}")
    return file


@pytest.fixture(scope="session")
def _reused_store():
    with ExitStack() as stack:
        yield cache(lambda kind: ReusedStore(stack.enter_context(scratch_database(kind))))


_PROJECT = pytest.StashKey[Project]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and _PROJECT in item.stash:
        for process in item.stash[_PROJECT].processes:
            report.sections.append((str(process.log_file), process.log[-LOG_TAIL:]))
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """Ends a project's processes first, or they would write to queues that were just removed."""
    if _PROJECT in item.stash:
        item.stash[_PROJECT].close()
    return (yield)
