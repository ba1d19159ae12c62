"""The commands that take a job file."""

import json
import os
import pwd
import sys

import click

from .. import frameworks
from ..plan import placeholders
from ..plan.errors import PlanError
from ..plan.jobfile import plan_file
from ..plan.model import Plan
from ..plan.settings import read_flags
from ..runtime.startup import availability
from ..runtime.startup.layout import RankLayout
from .options import SCRIPT_ONLY, SLURM_ONLY, JobCommand
from .starting import count_devices, own_command, start, with_nodes

job_file = click.argument("job_file", metavar="JOB.toml", type=click.Path(readable=False))


@click.command(cls=JobCommand, unlisted=[*SCRIPT_ONLY, *SLURM_ONLY])
@job_file
def up(job_file: str, **flags: object) -> None:
    """Run a job file: several programs, started and stopped in order.

    Options override the file.
    """
    plan = plan_file(job_file, read_flags(flags, os.environ), count_devices, with_nodes)
    try:
        start(plan)
    except PlanError as error:
        raise PlanError(f"{job_file}: {error}") from None


@click.command()
@job_file
def check(job_file: str) -> None:
    """Validate a job file, and print its start order and stop order."""
    from ..report.plan_summary import outline

    click.echo(outline(_plan_with_warnings(job_file)))


@click.command()
@job_file
@click.option("--user", "user_manager", is_flag=True, help="For `systemctl --user`, and not the system manager.")
def systemd_unit(job_file: str, user_manager: bool) -> None:
    """Print a systemd unit for this job and this installation."""
    from ..hosts.systemd.unit_file import unit_file

    plan = _plan_with_warnings(job_file)
    folders = [os.path.dirname(sys.executable), *os.environ.get("PATH", os.defpath).split(":")]
    environment = {"PATH": ":".join(dict.fromkeys(filter(os.path.isabs, folders)))}
    if "XDG_STATE_HOME" in os.environ:
        environment["XDG_STATE_HOME"] = os.environ["XDG_STATE_HOME"]
    used = {name for _, template in plan.templates() for name in placeholders.names_in(template)}
    for name in sorted(name[4:] for name in used if name.startswith("env.") and name[4:] not in environment):
        # Do not copy the value: it may be a secret, and everyone can read a unit file.
        click.echo(f"rankwarden: warning: the job uses ${{env.{name}}}; give it to the unit yourself", err=True)
    user = None if user_manager or os.geteuid() == 0 else _user_name()
    command = [*own_command(), "up", os.path.abspath(job_file)]
    click.echo(unit_file(plan, command, environment, user, user_manager), nl=False)


@click.command()
def schema() -> None:
    """Print the JSON Schema of job files, for editors."""
    from ..plan.tables import job_schema

    click.echo(json.dumps(job_schema(), indent=2))


def _plan_with_warnings(job_file: str) -> Plan:
    """Anything missing on this machine is only a warning, since the job may run on another."""
    warnings = []

    def count_or_one(kind: str) -> int:
        try:
            return count_devices(kind)
        except PlanError:
            if kind not in ("gpu", "xpu"):
                raise
            warnings.append(f"no {kind} is visible here, so a count of {kind!r} is shown as 1")
            return 1

    plan = plan_file(job_file, {}, count_or_one)
    framework = frameworks.load(plan.settings.framework)
    plan = framework.adapt(plan)
    try:
        RankLayout.alone(plan, framework).validate({})
    except PlanError as error:
        raise PlanError(f"{job_file}: {error}") from None
    warnings += [*plan.notes, *availability.missing_variables(plan, os.environ)]
    for warning in dict.fromkeys([*warnings, *availability.missing_files(plan, os.environ)]):
        click.echo(f"rankwarden: warning: {job_file}: {warning}", err=True)
    return plan


def _user_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())
