"""Keeps the forms to the tasks in `editable_tasks`."""

from collections.abc import Iterator, Mapping

from celery_taskq_beat.admin.pages import AdminPage, Context
from celery_taskq_beat.api.handle import ScheduleHandle
from celery_taskq_beat.errors import UnreadablePayload


def refusal(context: Context, handle: ScheduleHandle) -> AdminPage | None:
    """The page to show if the schedule would run any task that is not editable."""
    if handle.actor not in context.editable_tasks:
        return notice(403, f"The task {handle.actor} is not in `editable_tasks`.")
    try:
        options = handle.options
    except UnreadablePayload as error:
        return notice(409, f"It cannot be told which tasks it runs. {error}")
    if not context.editable_tasks.keys() >= set(_tasks_in(options)):
        return notice(403, "Its send options lead on to a task that is not in `editable_tasks`.")
    return None


def notice(status: int, text: str) -> AdminPage:
    shown = {"title": "That cannot be done here", "text": text, "status_code": status}
    return AdminPage("notice", shown)


def _tasks_in(node: object) -> Iterator[str]:
    """The tasks of links, chains and chords at any depth, and of a header that names one."""
    if isinstance(node, Mapping):
        if "task" in node and node.get("subtask_type") not in ("chain", "group", "chord"):
            yield str(node["task"])
        node = list(node.values())
    for each in node if isinstance(node, list | tuple) else ():
        yield from _tasks_in(each)
