"""JOB: a name, an id or a run folder."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from ..runs.known_jobs import Listing

Function = TypeVar("Function", bound=Callable[..., Any])


def job_argument(required: bool = False, running_only: bool = False) -> Callable[[Function], Function]:
    def complete(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
        jobs = [job.header for job in Listing().jobs if not running_only or job.is_running()]
        return sorted({word for job in jobs for word in (job.name, job.id) if word.startswith(typed)})

    return click.argument("job", required=required, shell_complete=complete)
