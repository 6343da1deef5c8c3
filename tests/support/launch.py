"""Runs a command with the tests' URLs pointing at a server that lives as long as it does.

python -m tests.support.launch mysql FOLDER_WITH_MYSQLD -- pytest -k mysql
python -m tests.support.launch pgbouncer -- pytest -k postgresql
"""

import os
import subprocess
import sys
from contextlib import contextmanager

from tests.support.servers import MySQL, PgBouncer, PostgreSQL


@contextmanager
def mysql(programs):
    with MySQL(os.path.abspath(programs)) as server:
        yield {"TASKQ_TEST_MYSQL_URL": server.url}


@contextmanager
def pgbouncer():
    with PostgreSQL() as server, PgBouncer(server) as bouncer:
        yield {"TASKQ_TEST_POSTGRES_URL": bouncer.url, "TASKQ_TEST_POSTGRES_ADMIN_URL": server.url}


def main(arguments):
    launchers = {"mysql": mysql, "pgbouncer": pgbouncer}
    if "--" not in arguments or arguments[0] not in launchers:
        return __doc__
    split = arguments.index("--")
    with launchers[arguments[0]](*arguments[1:split]) as variables:
        return subprocess.call(arguments[split + 1 :], env=os.environ | variables)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
