"""The command that prints a job's output."""

import contextlib
import os
import re
import select
import signal
import sys
from collections.abc import Iterable
from typing import Any

import click

from ..plan.errors import PlanError
from ..plan.values import duration
from ..runs import log_text, time_index
from ..runs.known_jobs import ControlError, find
from ..runs.logs import Query, read_logs
from ..system import linux
from .job_argument import job_argument

_NO_TIMES = "rankwarden: warning: some lines have no time, and count as written when their log last changed"


@click.command()
@job_argument()
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job ends.")
@click.option("--merged", is_flag=True, help="All processes together, in time order.")
@click.option("-t", "--timestamps", is_flag=True, help="Put its time before each line.")
@click.option("-n", "--tail", type=click.IntRange(0), metavar="N", help="Only the latest N lines.")
@click.option("--since", metavar="TIME", help="Only the lines of the last TIME, such as 30s, 10m or 2h.")
@click.option("--role", metavar="R", help="Only this role.")
@click.option("--rank", type=int, metavar="N", help="Only this rank; with --role, that role's process N.")
@click.option("--attempt", type=int, metavar="N", help="Only processes started in this attempt, from 0.")
def logs(job: str | None, since: str | None, **options: Any) -> None:
    """Print a job's output, one process after another or merged."""
    try:
        earliest = None if since is None else max(0, time_index.now() - int(duration(since) * time_index.SECOND))
    except PlanError as error:
        raise PlanError(f"--since: {error}") from None
    linux.raise_file_limit()
    found = find(job)
    names_a_node = re.fullmatch("node-[0-9]+", os.path.basename(os.path.abspath(job))) if job else False
    query = Query(since=earliest, all_nodes=not names_a_node, **options)
    pieces = read_logs(found, query)
    if query.merged or since is not None:
        pieces = log_text.noting_unknown_times(pieces, lambda: click.echo(_NO_TIMES, err=True))
    to_bytes = log_text.for_a_terminal if sys.stdout.isatty() else log_text.as_text
    try:
        _print(to_bytes(pieces, query.timestamps))
    except BrokenPipeError:
        _end_as_cat_would()
    except OSError as error:
        # Otherwise Python would try to write the rest as it exits, and complain.
        with contextlib.suppress(OSError):
            sys.stdout.close()
        raise ControlError(f"{error.filename or 'cannot print the logs'}: {error.strerror}") from None


def _print(texts: Iterable[bytes | None]) -> None:
    output = sys.stdout.buffer
    for text in texts:
        if text is not None:
            output.write(text)
            continue
        output.flush()
        # Otherwise `logs -f | head` would last until the job's next line.
        watcher = select.poll()
        watcher.register(output, 0)
        if watcher.poll(0):
            raise BrokenPipeError
    output.flush()


def _end_as_cat_would() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.raise_signal(signal.SIGPIPE)
