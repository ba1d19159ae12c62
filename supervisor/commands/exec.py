"""`rankwarden exec`."""

import os
import resource
import sys
from collections.abc import Mapping
from pathlib import Path

import click

from ..plan.build import plan_script
from ..plan.errors import PlanError
from ..plan.keys import flag_of, keys_of
from ..plan.model import Plan
from ..plan.settings import Settings, read_flags
from ..plan.values import FOLDER
from ..runtime.exec.handover import Handover, make_shims, with_handover
from ..runtime.exec.keeper import Command
from ..runtime.exec.outer import run_command
from ..system import linux, shell_scripts
from ..system.spawn import Launch
from .options import SLURM_ONLY, JobCommand
from .starting import count_devices

_REFUSED = {
    "detach": "`exec` stays until the command has ended. Start it with nohup and `&`",
    **dict.fromkeys(("module", "no_python", "run_path"), "that is for the launch line to say"),
}
_OWN_SETTINGS = ("grace", "kill_timeout", "signals_to_handle", "log_format")
#: Their placeholders are checked only in a plan.
_HOOKS = ("on_event", "on_finish")


@click.command(cls=JobCommand, unlisted=[*_REFUSED, *SLURM_ONLY], context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def exec(command: tuple[str, ...], **flags: object) -> None:
    """Run a command, and take over each torchrun or `accelerate launch` in it.

    \b
        rankwarden exec --max-restarts 3 -- bash train.sh

    Each launch runs as `rankwarden run` would run its line, with these options in place of the line's own.
    The exit status is the command's.
    """
    given = {name: _from_any_folder(name, value) for name, value in flags.items() if value is not None}
    for name in sorted(given.keys() & _REFUSED.keys()):
        if given[name]:
            raise PlanError(f"{flag_of(name)} does not go with `exec`: {_REFUSED[name]}")
    if not command[0]:
        raise PlanError("the command is empty")
    plan = _own_plan(given)
    linux.fill_standard_descriptors()
    scripts = shell_scripts.text_of(command, ".")
    handover = Handover(
        # With -E, the command's PYTHONPATH and PYTHONHOME cannot change what rankwarden imports.
        command=[sys.executable, "-E", str(Path(__file__).with_name("served_entry.py"))],
        package=__name__.rpartition(".")[0],
        path=list(map(os.path.abspath, sys.path)),
        flags=given,
        address=f"rankwarden-exec-{os.urandom(12).hex()}",
        event_folder=os.getcwd() if "on_event" in given else None,
        shims=make_shims(scripts),
    )
    env, file_limit = with_handover(os.environ, handover, scripts), resource.getrlimit(resource.RLIMIT_NOFILE)
    launch = Launch(argv=command, env=env, file_limit=file_limit)
    run_command(Command(launch=launch, plan=plan, address=handover.address, shims=handover.shims, scripts=scripts))


def _from_any_folder(name: str, value: object) -> object:
    """The command may change its folder before it launches."""
    is_path = keys_of(Settings)[name].reader is FOLDER and value
    return os.path.abspath(os.path.expanduser(str(value))) if is_path else value


def _own_plan(flags: Mapping[str, object]) -> Plan:
    """Checks each option's value. Whether they go together depends on the launch line."""
    values = read_flags(flags, {})
    settings = Settings(**{name: values[name] for name in values.keys() & {*_OWN_SETTINGS, *_HOOKS}})
    return plan_script(settings, "exec", (), own_python=sys.executable, environ={}, count_devices=count_devices)
