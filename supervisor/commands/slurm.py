"""`rankwarden slurm run` and `rankwarden slurm up`."""

import os
import signal
import sys
from typing import NoReturn

import click

from ..hosts.slurm.batch import run_step
from ..plan.errors import PlanError
from ..plan.jobfile import plan_file
from ..plan.model import Plan
from ..plan.settings import read_flags
from ..system import linux
from ..system.ports import Port
from .jobfiles import job_file
from .options import JobCommand
from .run import plan_of
from .starting import count_devices, own_command, with_nodes


class _ForwardingCommand(JobCommand):
    """Keeps its arguments as typed, to pass them on to each node's supervisor."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.obj = [self.name, *args]
        return super().parse_args(ctx, args)


@click.group()
def slurm() -> None:
    """In a Slurm allocation: run one supervisor on each node.

    The early warning of sbatch --signal stops the job in order, and requeues it.
    """


@slurm.command(cls=_ForwardingCommand, context_settings={"allow_interspersed_args": False})
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARG...]")
@click.pass_obj
def run(words: list[str], /, script: str, arguments: tuple[str, ...], **flags: object) -> None:
    """As `rankwarden run`, on every node of the allocation."""
    _launch(plan_of(script, arguments, flags, lambda settings: with_nodes(settings, _first_task_variables())), words)


@slurm.command(cls=_ForwardingCommand)
@job_file
@click.pass_obj
def up(words: list[str], /, job_file: str, **flags: object) -> None:
    """As `rankwarden up`, on every node of the allocation."""
    overrides = read_flags(flags, os.environ)
    _launch(
        plan_file(job_file, overrides, count_devices, lambda settings: with_nodes(settings, _first_task_variables())),
        words,
    )


def _first_task_variables() -> dict[str, str]:
    """The variables that srun will give the first node. With them, mistakes are reported once, before srun."""
    if not os.environ.keys() >= {"SLURM_JOB_ID", "SLURM_JOB_NUM_NODES", "SLURM_JOB_NODELIST"}:
        raise PlanError("this is no Slurm allocation; use `rankwarden slurm` in a batch script, or under salloc")
    nodes, hosts = os.environ["SLURM_JOB_NUM_NODES"], os.environ["SLURM_JOB_NODELIST"]
    return {"SLURM_STEP_NUM_NODES": nodes, "SLURM_STEP_NUM_TASKS": nodes, "SLURM_STEP_NODELIST": hosts}


def _launch(plan: Plan, words: list[str]) -> NoReturn:
    if plan.settings.detach:
        raise PlanError("--detach: Slurm would end the job as soon as this command returned")
    if plan.rendezvous is None and os.environ["SLURM_JOB_NUM_NODES"] != "1" and not plan.settings.standalone:
        raise PlanError("--nnodes 1 would run a separate job on each node; allocate one node, or give --standalone")
    port = Port()
    command = [*own_command(), *words]
    sys.exit(run_step(plan, command, port.number, lambda: linux.signal_on_parent_death(signal.SIGKILL)))
