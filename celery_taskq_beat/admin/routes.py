"""Every page and action, with the least role that may use it."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

from starlette.routing import compile_path

from celery_taskq_beat.admin import actions, bulk_actions, lists, one_off_actions, pages
from celery_taskq_beat.admin.forms import backfill, schedule
from celery_taskq_beat.admin.roles import Role

_MAX_PATH_LENGTH = 200
_SCHEDULE, _FIRE = "/schedules/{schedule_id:int}", "/fires/{fire_id}"


class Route(NamedTuple):
    view: Callable[..., Any]  # takes the context, and the path's parameters by name
    role: Role


PAGES = {
    "/": Route(pages.overview, "viewer"),
    "/schedules": Route(lists.schedules, "viewer"),
    _SCHEDULE: Route(pages.schedule, "viewer"),
    _FIRE: Route(pages.fire, "viewer"),
    "/fires": Route(lists.fires, "viewer"),
    "/once": Route(lists.one_offs, "viewer"),
    "/changes": Route(lists.changes, "viewer"),
    "/schedules/new": Route(schedule.new, "editor"),
    f"{_SCHEDULE}/edit": Route(schedule.edit, "editor"),
    f"{_SCHEDULE}/delete": Route(schedule.confirm_deletion, "editor"),
    f"{_SCHEDULE}/backfill": Route(backfill.show, "editor"),
}
# An action's path is that of its page, and a verb. A form with a page of its own posts to that.
ACTIONS = {
    f"{_SCHEDULE}/enable": Route(actions.enable, "operator"),
    f"{_SCHEDULE}/disable": Route(actions.disable, "operator"),
    f"{_SCHEDULE}/skip": Route(actions.skip, "operator"),
    f"{_SCHEDULE}/unskip": Route(actions.unskip, "operator"),
    f"{_SCHEDULE}/run": Route(actions.run, "operator"),
    f"{_FIRE}/resend": Route(actions.resend, "operator"),
    "/fires/resend": Route(bulk_actions.resend, "operator"),
    "/once/run": Route(one_off_actions.run, "operator"),
    "/once/move": Route(one_off_actions.move, "operator"),
    "/once/cancel": Route(one_off_actions.cancel, "operator"),
    "/once/cancel-all": Route(bulk_actions.cancel, "operator"),
    "/pause": Route(bulk_actions.pause, "operator"),
    "/resume": Route(bulk_actions.resume, "operator"),
    "/schedules/new": Route(schedule.create, "editor"),
    f"{_SCHEDULE}/edit": Route(schedule.update, "editor"),
    f"{_SCHEDULE}/delete": Route(schedule.delete, "editor"),
    f"{_SCHEDULE}/backfill": Route(backfill.start, "editor"),
    f"{_SCHEDULE}/backfill/cancel": Route(backfill.cancel, "editor"),
}
_compiled = cache(compile_path)


def match(routes: Mapping[str, Route], path: str) -> Route | None:
    """The path's route, whose view then takes only the context."""
    for template, (view, role) in routes.items() if len(path) < _MAX_PATH_LENGTH else ():
        pattern, _, convertors = _compiled(template)
        if found := pattern.fullmatch(path.rstrip("/") or "/"):
            given = {name: convertors[name].convert(v) for name, v in found.groupdict().items()}
            return Route(partial(view, **given), role)
    return None
