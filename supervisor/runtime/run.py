"""What guardian and supervisor both know about the job."""

import os
import signal
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from ..hosts.systemd import Service
from ..plan.model import Plan
from .runfolder import RunFolder


class Run(Struct, frozen=True, kw_only=True):
    plan: Plan
    job_id: str
    folder: RunFolder
    torchrun_folder: Path | None
    #: By local rank, under --numa-binding.
    cpus: Sequence[frozenset[int]]
    #: As the user had it. We raise ours, and the job gets this one.
    file_limit: tuple[int, int]
    service: Service | None
    notes: Sequence[str]


FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)


def signals_to_take(plan: Plan) -> set[int]:
    wanted = {*plan.stop_signals, *FORWARDED, signal.SIGCHLD, signal.SIGWINCH}
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        wanted.remove(signal.SIGHUP)  # We run under nohup.
    return wanted


def host_name() -> str:
    return os.uname().nodename
