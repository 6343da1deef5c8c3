"""A pytest plugin that chooses the servers that each test runs on, and the order of tests."""

from collections import defaultdict
from zlib import crc32

from tests.support.databases import has_second_driver

# For each parameter, the tests that are about it, and so run on each of its values.
_SUBJECT_OF = {
    "store_kind": ("tests/store/", "tests/simulation/", "tests/acceptance/test_rolling_upgrade.py"),
    "through_driver": ("tests/store/test_drivers.py", "tests/store/test_listening.py"),
    "broker_kind": ("tests/publisher/",),
}


def pytest_addoption(parser):
    parser.addoption(
        "--one-database",
        action="store_true",
        help="leave out MySQL, second drivers, and SQLite where a test also runs on PostgreSQL",
    )
    parser.addoption(
        "--in-turn",
        action="store_true",
        help="run each case on one database, driver and broker, unless that is what it tests",
    )


def on_one_database(items):
    names = {item.nodeid for item in items}

    def is_a_repeat(item):
        test, _, case = item.nodeid.partition("[")
        on_postgresql = f"{test}[{case.replace('sqlite', 'postgresql')}"
        has_a_twin = "sqlite" in case and on_postgresql in names
        return has_a_twin or "mysql" in case or "second_driver" in case

    return [item for item in items if not is_a_repeat(item)]


def in_turn(items):
    cases = defaultdict(list)
    for item in items:
        test, _, case = item.nodeid.partition("[")
        for parameter, about_it in _SUBJECT_OF.items():
            if not (test.startswith(about_it) or item.get_closest_marker("each_driver")):
                case = case.replace(parameters_of(item).get(parameter, ""), "")
        cases[test + case].append(item)
    # Chosen by name, so that adding a test does not move the others to another server.
    chosen = {twins[crc32(name.encode()) % len(twins)] for name, twins in cases.items()}
    return [item for item in items if item in chosen]


def parameters_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def pytest_collection_modifyitems(config, items):
    def is_a_repeat(item):
        given = parameters_of(item)
        is_second = given.get("through_driver") == "second_driver"
        return is_second and not has_second_driver(given.get("store_kind"))

    items[:] = [item for item in items if not is_a_repeat(item)]
    if config.getoption("--one-database"):
        items[:] = on_one_database(items)
    if config.getoption("--in-turn"):
        items[:] = in_turn(items)
    # The longest tests go first, or the run would end with one of them alone.
    items.sort(key=lambda item: not item.nodeid.startswith("tests/simulation/"))
