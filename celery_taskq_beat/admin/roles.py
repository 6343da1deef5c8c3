"""Who is using the pages, and what they may do."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from celery_taskq_beat.errors import ConfigurationError, quoted
from celery_taskq_beat.model import values

Role = Literal["viewer", "operator", "editor"]  # Each may do all that those before it may.
ROLES: tuple[Role, ...] = get_args(Role)


@dataclass(frozen=True)
class Operator:
    """What `authorize` returns for a known user. The name goes into the audit trail."""

    name: str | None
    role: Role

    def __post_init__(self) -> None:
        vars(self)["name"] = values.optional(values.tag, "The operator's name", self.name)
        vars(self)["role"] = values.choice("role", self.role, ROLES)

    def may(self, role: Role) -> bool:
        return ROLES.index(self.role) >= ROLES.index(role)


def django_permissions(request: Any) -> Any:
    """An `authorize` for Django: active users get the highest role that they have permission for.

    Anonymous users are sent to `LOGIN_URL`.
    """
    from django.contrib.auth.views import redirect_to_login

    user = request.user
    if not user.is_authenticated:
        return redirect_to_login(request.get_full_path())
    for role in reversed(ROLES) if user.is_active else ():
        if user.has_perm(f"taskq.{role}"):
            return Operator(user.get_username(), role)
    return False


def task_names(given: Iterable[Any]) -> tuple[str, ...]:
    """The names in `editable_tasks`, which holds tasks or their names."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise ConfigurationError(f"editable_tasks is {quoted(given)}. Give a list of tasks.")
    names = (values.key("An editable task", getattr(task, "name", task)) for task in given)
    return tuple(sorted({name.strip() for name in names}))
