"""The commands that change a running job, or wait for it."""

import math
import signal as signals
import sys

import click

from ..plan.errors import PlanError
from ..plan.values import duration, signal_number
from ..report.wording import culprit_line, plain
from ..runs.known_jobs import find
from ..runs.waiting import wait_for_result
from ..runtime.control import client
from .job_argument import job_argument

#: As timeout(1) exits.
_TIMED_OUT = 124


@click.command()
@job_argument()
@click.option("--timeout", metavar="TIME", help="Give up after this long, and exit 124. The job goes on.")
def wait(job: str | None, timeout: str | None) -> None:
    """Wait for a job to end, and exit with its status."""
    try:
        seconds = math.inf if timeout is None else duration(timeout)
    except PlanError as error:
        raise PlanError(f"--timeout: {error}") from None
    if signals.getsignal(signals.SIGINT) is signals.default_int_handler:
        # click would exit 1, which a script would take for the job's status.
        signals.signal(signals.SIGINT, signals.SIG_DFL)
    found = find(job)
    if (result := wait_for_result(found, seconds)) is None:
        click.echo(plain(f"rankwarden: {found.header.id} is still running after --timeout {timeout}"), err=True)
        sys.exit(_TIMED_OUT)
    if result["exit_code"]:
        why = f": {culprit_line(result['culprit'], found.header.roles)}" if result["culprit"] else ""
        ending = f"{found.header.id} {result['outcome']} (exit {result['exit_code']}){why}"
        click.echo(plain(f"rankwarden: {ending}"), err=True)
    # Earlier releases did not write this key.
    sys.exit(result.get("fatal_status") or result["exit_code"])


@click.command()
@job_argument(running_only=True)
def stop(job: str | None) -> None:
    """Stop a job in order, and return once it is gone."""
    found = find(job, to_control=True)
    if found.is_running():
        client.stop_and_wait(found)
    else:
        click.echo(f"rankwarden: {found.header.id} has already ended", err=True)


@click.command()
@job_argument(running_only=True)
def restart(job: str | None) -> None:
    """Stop a job's ranks in order and start them again.

    This does not count against --max-restarts. Roles of kind "sink" stay up.
    """
    client.ask(find(job, to_control=True), "restart")


def _signal_names(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    return [each.name[3:] for each in signals.Signals if each.name[3:].startswith(typed.upper())]


@click.command()
@job_argument(required=True, running_only=True)
@click.argument("sig", shell_complete=_signal_names)
def signal(job: str, sig: str) -> None:
    """Send a signal to a job.

    A stop signal stops it in order, and KILL ends it at once. USR1 and USR2 go to the ranks that
    catch them, and any other signal to every rank.
    """
    signum = signal_number(sig)
    client.ask(find(job, to_control=True), "signal", signal=signum)
