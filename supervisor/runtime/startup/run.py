"""What guardian and supervisor both know about the job."""

import signal
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from ...hosts.base import Host
from ...plan.model import Plan
from ...runs.folder import RunFolder


class Run(Struct, frozen=True, kw_only=True):
    plan: Plan
    job_id: str
    folder: RunFolder
    #: `${run_dir}`. Nodes that were given one folder keep their own files in `node-N/` under it.
    shared_folder: Path
    #: That N, or 0. It orders the nodes that have no --node-rank.
    node_hint: int
    #: Signs this node's messages to the others.
    secret: str | None
    #: All that the job runs under, such as Slurm or systemd.
    host: Host
    torchrun_folder: Path | None
    #: By local rank, under --numa-binding.
    cpus: Sequence[frozenset[int]]
    #: The user's limit on open files. We raise our own, and the job's processes get this one.
    file_limit: tuple[int, int]
    notes: Sequence[str]


FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)


def signals_to_take(plan: Plan) -> set[int]:
    wanted = {*plan.stop_signals, *FORWARDED, plan.settings.warning_signal, signal.SIGCHLD, signal.SIGWINCH}
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        wanted.remove(signal.SIGHUP)  # We run under nohup.
    return wanted
