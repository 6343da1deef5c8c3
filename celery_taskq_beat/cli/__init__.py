"""The `celery taskq` commands. Every `celery` command imports this module, so it stays light."""

from importlib import import_module
from typing import Any

import click
from celery.bin.base import handle_preload_options

# Each command's module and name there, under the headings of `--help`.
SECTIONS = {
    "Looking": {
        "status": "health:status",
        "list": "looking:list_",
        "show": "looking:show",
        "history": "looking:history",
        "changes": "changes:changes",
        "next": "preview:next_",
        "admin": "admin:admin",
    },
    "Changing schedules": {
        "create": "changing:create",
        "update": "changing:update",
        "delete": "changing:delete",
        "enable": "changing:enable",
        "disable": "changing:disable",
        "skip": "changing:skip",
        "unskip": "changing:unskip",
    },
    "Firing": {
        "run": "firing:run",
        "backfill": "firing:backfill",
        "resend": "firing:resend",
        "once": "one_offs:once",
        "pause": "pausing:pause",
        "resume": "pausing:resume",
        "limit": "maintenance:limit",
    },
    "The store": {
        "sync": "maintenance:sync",
        "migrate": "maintenance:migrate",
        "reseal": "maintenance:reseal",
        "export": "transfer:export",
        "import": "transfer:import_",
    },
}
_PLACES = {name: place for section in SECTIONS.values() for name, place in section.items()}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_PLACES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _PLACES:
            return None
        module, attribute = _PLACES[cmd_name].split(":")
        command: click.Command = getattr(import_module(f"{__name__}.{module}"), attribute)
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        from celery_taskq_beat.cli.support import require_command

        require_command(ctx, self, args[0])
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, names in SECTIONS.items():
            commands = ((name, self.get_command(ctx, name)) for name in names)
            with formatter.section(heading):
                formatter.write_dl(
                    [(name.ljust(8), it.get_short_help_str(66)) for name, it in commands if it]
                )

    def invoke(self, ctx: click.Context) -> Any:
        from celery_taskq_beat.cli.support import plain_errors, system_user
        from celery_taskq_beat.model.changes import through

        with plain_errors(), through("command", system_user()):
            return super().invoke(ctx)


@click.group(cls=_LazyGroup)
@click.option(
    "-s",
    "--schedule",
    "schedule_file",
    metavar="FILE",
    help="Use the default SQLite store of a beat that was started with -s FILE.",
)
@click.pass_context
@handle_preload_options  # type: ignore[untyped-decorator]
def taskq(ctx: click.Context, /, schedule_file: str | None, **preload_options: Any) -> None:
    """See and steer schedules, one-offs and their fires."""
    if schedule_file:
        from celery_taskq_beat.cli.support import use_schedule_file

        use_schedule_file(schedule_file)
