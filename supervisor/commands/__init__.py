"""The command line. Each command parses its arguments and calls the layers below."""

# ruff: noqa: E402

import gc
import importlib
import os
import shlex
import sys

# At Python's 700, a tenth of the time of our imports goes to collections that find nothing.
gc.set_threshold(100_000)

import click

from ..plan.errors import PlanError, UserError
from .guessing import line_meant_by
from .help_sections import COMMANDS, write_sections

#: Command -> its module. One is imported only when it is used, which keeps `run` quick to start.
_COMMANDS = {
    "run": "run",
    "exec": "exec",
    "up": "jobfiles",
    "check": "jobfiles",
    "ls": "viewing",
    "status": "viewing",
    "logs": "logs",
    "stacks": "viewing",
    "report": "report",
    "wait": "control",
    "stop": "control",
    "restart": "control",
    "signal": "control",
    "slurm": "slurm",
    "systemd-unit": "jobfiles",
    "schema": "jobfiles",
}


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        asks_us = args and args[0] in (*ctx.help_option_names, "--version")
        if not (asks_us or ctx.resilient_parsing) and (meant := line_meant_by(args, _COMMANDS)):
            ctx.fail(f"{args[0]!r} is not a command. Did you mean `rankwarden {shlex.join(meant)}`?")
        return super().parse_args(ctx, args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f".{_COMMANDS[cmd_name]}", __name__)
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        command.name = cmd_name
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        commands = filter(None, (self.get_command(ctx, name) for name in _COMMANDS))
        rows = {
            name: (name, command.get_short_help_str(200)) for name, command in zip(_COMMANDS, commands, strict=True)
        }
        write_sections(formatter, COMMANDS, rows)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="rankwarden")
def cli() -> None:
    """Supervise a multi-worker job. Type `rankwarden run` where you typed `torchrun`.

    Where a command takes a JOB, that is a name, an id or a run folder. Leave it out if only one job is running.
    """


def _require_working_folder() -> None:
    try:
        os.getcwd()
    except FileNotFoundError:
        raise PlanError("the current folder has been deleted; change to another one") from None


def main() -> None:
    try:
        _require_working_folder()
        cli(prog_name="rankwarden")
    except UserError as error:
        click.echo(f"rankwarden: error: {error}", err=True)
        sys.exit(error.exit_code)
