"""The other schedulers, in an environment of their own with the same Celery and drivers."""

import subprocess
import sys
import venv
from functools import cache
from importlib.metadata import distributions, version
from pathlib import Path

from benchmarks.harness.report import progress

FOLDER = Path(__file__).resolve().parents[2] / ".venv-peers" / f"celery-{version('celery')}"
PEERS = ["celery-redbeat==2.4.2", "django-celery-beat==2.9.0", "sqlalchemy-celery-beat==0.9.1"]
SAME_AS_OURS = [
    "celery",
    "kombu",
    "amqp",
    "redis",
    "hiredis",
    "psycopg",
    "psycopg-binary",
    "psycopg2-binary",
    "pymysql",
    "mysqlclient",
]


@cache
def python():
    ours = {each.name.lower().replace("_", "-"): each.version for each in distributions()}
    pins = [f"{name}=={ours[name]}" for name in SAME_AS_OURS if name in ours]
    wanted = [*PEERS, "celery[redis]", *pins]
    stamp, contents = FOLDER / "installed.txt", "\n".join([sys.version, *wanted])
    interpreter = FOLDER / "bin" / "python"
    if not stamp.exists() or stamp.read_text() != contents:
        progress(f"installing the peers in {FOLDER}")
        venv.create(FOLDER, clear=True, with_pip=True, symlinks=True)
        subprocess.run([interpreter, "-m", "pip", "install", "--quiet", *wanted], check=True)
        stamp.write_text(contents)
    return interpreter
