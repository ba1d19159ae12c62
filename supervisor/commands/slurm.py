"""`rankwarden slurm run` and `rankwarden slurm up`. srun runs the same command again on each node, as its task."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

import click
from msgspec.structs import replace

from ..hosts.slurm import srun, step
from ..hosts.slurm.batch import System, read_allocation, run_step
from ..plan.build import DeviceCounter, resolve_count
from ..plan.errors import PlanError
from ..plan.jobfile import Placer, plan_file
from ..plan.model import Plan
from ..plan.settings import Settings, read_flags
from ..system import linux, shortage
from ..system.ports import Port
from .jobfiles import job_file
from .options import SCRIPT_ONLY, JobCommand
from .run import plan_of
from .starting import count_devices, own_command, start, with_nodes

srun_args = click.option(
    "--srun-args", multiple=True, metavar="OPTIONS", help="More options for srun, split as a shell would split them."
)


class _ForwardingCommand(JobCommand):
    """Keeps its arguments as typed, to pass them on to each node's supervisor."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if _is_task():
            args = srun.unescape(args)
            srun.restore_variables(os.environ)
        ctx.obj = ["slurm", self.name, *args]
        return super().parse_args(ctx, args)


@click.group()
def slurm() -> None:
    """Run a job on every node of a Slurm allocation.

    The early warning of sbatch --signal stops the job in order, and requeues it.
    """


@slurm.command(cls=_ForwardingCommand, unlisted=["detach"], context_settings={"allow_interspersed_args": False})
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARG...]")
@srun_args
@click.pass_obj
def run(
    words: list[str], /, script: str, arguments: tuple[str, ...], srun_args: tuple[str, ...], **flags: object
) -> None:
    """As `rankwarden run`, on every node of the allocation."""

    def plan(count: DeviceCounter, place: Placer) -> Plan:
        def counted(settings: Settings) -> Settings:
            ranks = resolve_count(settings.nproc_per_node or 1, count, "--nproc-per-node")
            return place(replace(settings, nproc_per_node=ranks))

        return plan_of(script, arguments, flags, counted)

    _launch(plan, words, srun_args)


@slurm.command(cls=_ForwardingCommand, unlisted=["detach", *SCRIPT_ONLY])
@job_file
@srun_args
@click.pass_obj
def up(words: list[str], /, job_file: str, srun_args: tuple[str, ...], **flags: object) -> None:
    """As `rankwarden up`, on every node of the allocation."""
    overrides = read_flags(flags, os.environ)
    _launch(lambda count, place: plan_file(job_file, overrides, count, place), words, srun_args)


def _is_task() -> bool:
    return step.ENDING_VARIABLE in os.environ


def _launch(
    make_plan: Callable[[DeviceCounter, Placer], Plan], words: Sequence[str], srun_args: Sequence[str]
) -> NoReturn:
    if _is_task():
        start(make_plan(count_devices, with_nodes))
    arguments = srun.read_arguments(srun_args)
    allocation = read_allocation()
    parts = srun.parts_of(allocation, arguments)
    nodes = sum(part.nodes for part in parts)
    # With the variables that srun will give the first node, mistakes are reported once, before srun.
    first_task = {"SLURM_STEP_NUM_NODES": str(nodes), "SLURM_STEP_NUM_TASKS": str(nodes)}
    first_task["SLURM_STEP_NODELIST"] = parts[0].component.nodes[0]
    plan = make_plan(_guess_devices, lambda settings: with_nodes(settings, first_task))
    if plan.settings.detach:
        raise PlanError("--detach: Slurm would end the job as soon as this command returned")
    if plan.rendezvous is None and nodes > 1 and not plan.settings.standalone:
        raise PlanError("--nnodes 1 would run a separate job on each node; allocate one node, or give --standalone")
    port = Port()
    command = srun.command(parts, arguments, [*own_command(), *words], os.environ)
    system = System(tie_to_us=lambda: linux.signal_on_parent_death(signal.SIGKILL), retry=shortage.retry)
    sys.exit(run_step(plan, allocation, command, port.number, system))


def _guess_devices(kind: str) -> int:
    """This may be a login node, with none of the devices that the job's nodes have."""
    try:
        return count_devices(kind)
    except PlanError:
        return 1
