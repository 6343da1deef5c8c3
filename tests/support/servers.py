"""Servers of a test's own, on loopback, with their data in a temporary folder.

server = own_server("redis", durable=True)      # the fixture: started, and removed at the end
server.url
server.stop(); server.start()                   # the same port and data; `kill()` is a crash
server.freeze(); server.thaw()

Outside pytest each class is a context manager. A missing program skips the test.
"""

import os
import pwd
import random
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.support import brokers, databases, services
from tests.support.processes import Process
from tests.support.waiting import wait_until

# Where packages put programs that are not on an ordinary user's PATH.
_MORE_FOLDERS = ["/usr/sbin", "/usr/local/sbin"]


def free_port():
    """Below the range of outgoing connections, which could take it while its server is down."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def program(name, *first_folders):
    folders = [*map(str, first_folders), *os.get_exec_path(), *_MORE_FOLDERS]
    found = shutil.which(name, path=os.pathsep.join(folders))
    return found or services.missing(f"The program {name} is not installed.")


class Server:
    url: str
    ping = staticmethod(databases.ping)
    stop_signal = signal.SIGTERM
    refuses_root = False

    def __init__(self):
        self.port = free_port()
        self.process = None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="taskq-server-"))
        self._popen_options = {"cwd": self.folder}
        if self.refuses_root and os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._popen_options |= {"user": nobody.pw_uid, "group": nobody.pw_gid}
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    def prepare(self):
        """Lays out the folder, once."""

    def command(self):
        raise NotImplementedError

    def start(self):
        """Returns once the server answers."""
        self.process = Process(self.command(), self.folder / "server.log", **self._popen_options)
        wait_until(self._answers, f"{type(self).__name__} to start", timeout=120)

    def stop(self):
        self.process.thaw()
        self.process.send(self.stop_signal)
        self.process.wait()

    def kill(self):
        self.process.kill()

    def freeze(self):
        self.process.freeze()

    def thaw(self):
        self.process.thaw()

    def close(self):
        if self.process:
            self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _run(self, *command):
        done = subprocess.run(command, capture_output=True, text=True, **self._popen_options)
        assert done.returncode == 0, f"{command[0]} failed:\n{done.stdout}{done.stderr}"

    def _answers(self):
        assert self.process.is_alive, f"{type(self).__name__} ended:\n{self.process.log[-3000:]}"
        try:
            self.ping(self.url)
        except Exception:
            return False
        return True


class Redis(Server):
    """A `durable` one keeps every acknowledged write through a kill."""

    ping = staticmethod(brokers.ping)

    def __init__(self, *, durable=False):
        super().__init__()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self._durable = durable

    def command(self):
        return [
            program("redis-server"),
            *("--bind", "127.0.0.1", "--port", self.port, "--dir", self.folder, "--save", ""),
            *("--appendonly", "yes" if self._durable else "no", "--appendfsync", "always"),
        ]


class PostgreSQL(Server):
    stop_signal = signal.SIGINT  # SIGTERM would wait for clients to leave.
    refuses_root = True

    def __init__(self):
        super().__init__()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

    def prepare(self):
        self._run(
            self._program("initdb"),
            *("--pgdata=data", "--username=postgres", "--auth=trust", "--no-sync"),
            *("--encoding=UTF8", "--locale=C"),
        )

    def command(self):
        return [
            self._program("postgres"),
            *("-D", "data", "-h", "127.0.0.1", "-p", self.port, "-k", ""),
            "--fsync=off",  # The machine stays up, whatever happens to the server.
            "--dynamic_shared_memory_type=mmap",  # in the folder, so that a kill leaks none
        ]

    def close(self):
        if self.process and self.process.is_alive:
            self.thaw()
            self.process.send(signal.SIGQUIT)  # Unlike a kill, this frees its shared memory.
            self.process.wait()
        super().close()

    @staticmethod
    def _program(name):
        if not shutil.which("pg_config"):
            return program(name)
        return program(name, subprocess.check_output(["pg_config", "--bindir"], text=True).strip())


class MariaDB(Server):
    def __init__(self):
        super().__init__()
        self.url = f"mysql://root@127.0.0.1:{self.port}/taskq"

    def prepare(self):
        self._install()
        (self.folder / "init.sql").write_text("CREATE DATABASE IF NOT EXISTS taskq;\n")

    def command(self):
        return [
            self._daemon(),
            *self._options(),
            "--bind-address=127.0.0.1",
            f"--port={self.port}",
            f"--socket={self.folder}/socket",
            f"--init-file={self.folder}/init.sql",
        ]

    def _daemon(self):
        return program("mariadbd")

    def _install(self):
        self._run(
            program("mariadb-install-db"),
            *self._options(),
            *("--auth-root-authentication-method=normal", "--skip-test-db"),
        )

    def _options(self):
        return [
            "--no-defaults",
            f"--datadir={self.folder}/data",
            f"--tmpdir={self.folder}",
            "--innodb-flush-log-at-trx-commit=2",  # Enough while the machine stays up.
            *(["--user=root"] if os.geteuid() == 0 else []),
        ]


class MySQL(MariaDB):
    """MySQL itself, from the folder that holds its `mysqld`."""

    def __init__(self, programs):
        super().__init__()
        self._programs = programs

    def command(self):
        return [*super().command(), "--mysqlx=OFF", "--skip-log-bin"]

    def _daemon(self):
        return program("mysqld", self._programs)

    def _install(self):
        self._run(self._daemon(), *self._options(), "--initialize-insecure")


class PgBouncer(Server):
    """In transaction mode, before every database of a `PostgreSQL`."""

    refuses_root = True

    def __init__(self, postgresql):
        super().__init__()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self._behind = postgresql.port

    def prepare(self):
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self._behind} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\n"
            "unix_socket_dir =\nauth_type = any\npool_mode = transaction\nmax_client_conn = 500\n"
            "server_round_robin = 1\n"  # Reusing the latest session would hide leaked state.
        )

    def command(self):
        return [program("pgbouncer"), "pgbouncer.ini"]


class RabbitMQ(Server):
    ping = staticmethod(brokers.ping)

    def __init__(self, programs="/usr/lib/rabbitmq/bin"):
        """Debian's script on the PATH serves only the system's own node."""
        super().__init__()
        self._programs = programs
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}//"
        self._port_mapper = None

    def prepare(self):
        # Erlang would otherwise start a port mapper that outlives the server.
        mapper_port = free_port()
        self._port_mapper = Process(
            [program("epmd"), "-address", "127.0.0.1", "-port", mapper_port],
            self.folder / "epmd.log",
        )
        (self.folder / "plugins").write_text("[].\n")
        (self.folder / "env.conf").touch()
        (self.folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\n"
            "distribution.listener.interface = 127.0.0.1\n"
        )
        self._popen_options["env"] = {
            "PATH": os.pathsep.join([str(self._programs), os.environ["PATH"]]),  # for its Erlang
            "LANG": "C.UTF-8",
            "HOME": str(self.folder),
            "ERL_EPMD_PORT": str(mapper_port),
            "RABBITMQ_NODENAME": f"taskq{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONF_ENV_FILE": f"{self.folder}/env.conf",
            "RABBITMQ_CONFIG_FILE": f"{self.folder}/rabbitmq.conf",
            "RABBITMQ_ADVANCED_CONFIG_FILE": f"{self.folder}/advanced.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": f"{self.folder}/plugins",
            "RABBITMQ_MNESIA_BASE": f"{self.folder}/data",
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1 +sbwt none +sbwtdcpu none +sbwtdio none",
        }

    def command(self):
        return [program("rabbitmq-server", self._programs)]

    def close(self):
        if self._port_mapper:
            self._port_mapper.kill()
        super().close()


SERVERS = {"redis": Redis, "rabbitmq": RabbitMQ, "postgresql": PostgreSQL, "mysql": MariaDB}
