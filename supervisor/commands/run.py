"""`rankwarden run`."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence

import click

from ..plan.build import plan_script
from ..plan.model import Plan
from ..plan.settings import Settings, read_flags
from .options import SLURM_ONLY, JobCommand
from .starting import count_devices, start, with_nodes


@click.command(cls=JobCommand, unlisted=SLURM_ONLY, context_settings={"allow_interspersed_args": False})
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARG...]")
def run(script: str, arguments: tuple[str, ...], **flags: object) -> None:
    """Run a script once for each rank. It takes torchrun's command line.

    \b
        rankwarden run --nproc-per-node 8 --max-restarts 3 train.py --lr 3e-4

    Everything after SCRIPT is passed to it. torchrun's options may be shortened, spelt with
    underscores, or set by their PET_ variables.
    """
    start(plan_of(script, arguments, flags, with_nodes))


def plan_of(
    script: str, arguments: Sequence[str], flags: Mapping[str, object], place: Callable[[Settings], Settings]
) -> Plan:
    # As under torchrun, a `--` right after the script only marks where its arguments begin.
    arguments = arguments[1:] if arguments[:1] == ("--",) else arguments
    settings = place(Settings(**read_flags(flags, os.environ)))
    return plan_script(
        settings, script, arguments, own_python=sys.executable, environ=os.environ, count_devices=count_devices
    )
