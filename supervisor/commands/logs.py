"""The command that prints a job's output."""

import sys

import click

from ..runs.known_jobs import find
from ..runs.logs import read_logs
from ..system import linux
from .job_argument import job_argument


@click.command()
@job_argument()
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job ends.")
@click.option("--role", metavar="R", help="Only this role.")
@click.option("--rank", type=int, metavar="N", help="Only this rank; with --role, that role's process N.")
@click.option("--attempt", type=int, metavar="N", help="Only processes started in this attempt, from 0.")
def logs(job: str | None, follow: bool, role: str | None, rank: int | None, attempt: int | None) -> None:
    """Print a job's output, one process after another."""
    # Following keeps two files open for each process.
    linux.raise_file_limit()
    for chunk in read_logs(find(job), role, rank, attempt, follow):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
