"""The commands that only read."""

import json
import sys
import time
from typing import Any

import click
import msgspec
from rich.console import Console
from rich.live import Live

from ..core.records.stacks import Snapshot
from ..report import job_table, source_code
from ..report.stacks import fold, show
from ..report.status import status_view
from ..report.wording import plain
from ..runs.known_jobs import ControlError, Listing, find
from ..runtime.control import client
from ..runtime.control.native_stacks import find_py_spy, with_native_frames
from ..runtime.control.usage import Meter
from ..system.linux import host_name
from .job_argument import job_argument

_RECENT = 20
_WATCH_INTERVAL = 1.0

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def console() -> Console:
    # Do not wrap lines for a pipe: grep could not match an id that is split across lines.
    return Console(width=None if sys.stdout.isatty() else 1000)


@click.command()
@click.option(
    "-a", "--all", "everything", is_flag=True, help=f"Every job, not just the last {_RECENT} that have ended."
)
@as_json
def ls(everything: bool, as_json: bool) -> None:
    """List running and recent jobs, newest first."""
    listing = Listing()
    listing.warn_of_stalls()
    jobs = listing.jobs[::-1]
    running = [job for job in jobs if job.is_running()]
    ended = [job for job in jobs if job not in running][: None if everything else _RECENT]
    statuses = [client.listed_status(job, in_detail=as_json) for job in running + ended]
    if as_json:
        click.echo(json.dumps(statuses, indent=2))
        return
    screen = console()
    if sys.stdout.isatty():
        lines = job_table.for_a_terminal(statuses, screen.width, host_name())
    else:
        lines = job_table.for_a_pipe(statuses)
    screen.print(*lines, sep="\n", soft_wrap=True)


@click.command()
@job_argument()
@as_json
@click.option("-w", "--watch", is_flag=True, help="Keep it up to date until the job ends.")
def status(job: str | None, as_json: bool, watch: bool) -> None:
    """Show a job's processes, with their state, step, CPU and memory."""
    found, meter, screen = find(job), Meter(), console()

    def look() -> dict[str, Any]:
        seen = client.status_of(found)
        meter.add_usage(seen)
        return seen

    seen = look()
    if watch and not as_json and screen.is_terminal:
        with Live(status_view(seen), console=screen, auto_refresh=False) as live:
            while seen["finished"] is None:
                live.refresh()
                time.sleep(_WATCH_INTERVAL)
                live.update(status_view(seen := look()))
        return
    while True:
        if as_json:
            click.echo(json.dumps(seen, indent=None if watch else 2))
        else:
            screen.print(status_view(seen))
        if not watch or seen["finished"] is not None:
            return
        time.sleep(_WATCH_INTERVAL)
        seen = look()


@click.command()
@job_argument(running_only=True)
@click.option("--native/--no-native", default=True, help="Add native frames if py-spy is installed. Default: on.")
def stacks(job: str | None, native: bool) -> None:
    """Print every Python stack of a running job, with equal ones folded together."""
    found = find(job)
    snapshots = msgspec.convert(client.ask(found, "stacks")["snapshots"], list[Snapshot])
    if not snapshots:
        raise ControlError("no process of this job runs the probe: it has no Python, or was started with --no-probe")
    if py_spy := native and find_py_spy():
        snapshots = [each if each.host else with_native_frames(each, py_spy) for each in snapshots]
    source_code.read_for_snapshots(snapshots)
    click.echo(plain(show(fold(snapshots), found.header.roles)))
