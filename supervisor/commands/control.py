"""The commands that change a running job."""

import signal as signals

import click

from ..plan.values import signal_number
from ..runs.known_jobs import find
from ..runtime.control import client
from .job_argument import job_argument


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
    """Stop the group in order and start it again. Sinks stay up, and no restart is used."""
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
