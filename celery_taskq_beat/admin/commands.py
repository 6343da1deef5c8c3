"""Makes the commands that messages suggest work when they are pasted."""

import re
import sys
from functools import lru_cache

from celery import Celery

_PROGRAM = re.compile(r"^celery (?:-A proj )?(?=taskq |beat )")
_NOT_THE_PROJECT = ("__main__", "__mp_main__", "celery", "celery_taskq_beat")


def with_app(command: str, app: Celery) -> str:
    return _PROGRAM.sub(lambda _: f"celery -A {_import_path(app)} ", command)


@lru_cache(maxsize=8)
def _import_path(app: Celery) -> str:
    """An app does not know its module. Modules are listed as they finish, so it is the first."""
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] not in _NOT_THE_PROJECT:
            for attribute, value in dict(getattr(module, "__dict__", {})).items():
                if value is app:
                    return name if attribute == "app" else f"{name}:{attribute}"
    return "YOUR_APP"
