"""Words errors for a shell: one line, with the mend as a flag, or the nearest command."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from celery_taskq_beat.cli.support import current_app
from celery_taskq_beat.errors import TaskqError, nearest, quoted
from celery_taskq_beat.model.values import printable

# The mends that the API words for Python, as a shell has them.
_SHELL_SPELLINGS = {
    r"give app\.signature\(.*\)\.$": "add --remote.",
    r"or replace=True\.$": "or --replace.",
    r"Give static_payload=None with the payload_factory\.$": "Add --clear payload.",
    r"or force the run\.$": "or add --force.",
    r"Give seconds, a timedelta, or text such as": "Give seconds, or text such as",
    r"seconds, a timedelta, Celery's crontab or schedule, or an RRULE": "or an RRULE",
}


def in_shell_words(message: str) -> str:
    if message.startswith("There is no store"):
        from celery_taskq_beat.runtime import Runtime

        if not Runtime.of(current_app()).is_shared:
            return f"{message} If beat runs with -s FILE, use `celery taskq -s FILE ...`."
    for python, shell in _SHELL_SPELLINGS.items():
        message = re.sub(python, shell, message)
    return message


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turns a `TaskqError` into one line and exit status 1. The `taskq` group does it for all."""
    try:
        yield
    except TaskqError as error:
        raise click.ClickException(printable(in_shell_words(str(error)))) from None
    except click.UsageError as error:
        message = error.format_message()
        # A group that was given no command raises its help, whose line breaks must stay.
        if printable(message) == message or (error.ctx and message == error.ctx.get_help()):
            raise
        raise click.UsageError(printable(message), error.ctx) from None


def require_command(ctx: click.Context, group: click.Group, word: str) -> None:
    known = group.list_commands(ctx)
    if word not in known and not word.startswith("-") and not ctx.resilient_parsing:
        ctx.fail(f"No such command {quoted(word)}.{nearest(word, known)}")


class SuggestingGroup(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        require_command(ctx, self, args[0])
        return super().resolve_command(ctx, args)
