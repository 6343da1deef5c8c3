"""What differs between the versions of Celery that are supported, 5.3 to 5.7.

Code that can work one way on all of them does so where it is, and needs no entry here.
"""

from collections.abc import Callable
from typing import Any

import celery

_CELERY: tuple[int, int] = celery.VERSION[:2]

# The `ignore_result` header that `send_task` writes for a task that the app lacks.
DEFAULT_IGNORE_RESULT = None if _CELERY >= (5, 7) else False


def repr_levels(app: celery.Celery) -> int | None:
    """How deep the `argsrepr` and `kwargsrepr` headers show nested arguments."""
    levels: int | None = app.conf.task_repr_maxlevels if _CELERY >= (5, 7) else 3
    return levels


def model_dumper(task: celery.Task) -> Callable[[Any, Any], tuple[Any, Any]] | None:
    """What `apply_async` turns Pydantic arguments into plain data with, if it does."""
    return task._dump_pydantic_arguments if _CELERY >= (5, 7) else None
