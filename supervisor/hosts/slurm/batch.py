"""`rankwarden slurm`: the batch script's process. It starts one supervisor on each node, and requeues the job.

srun answers SIGTERM by killing the step, and passes other signals to more processes than we would
like. So it never gets one from us: what we have to tell the supervisors goes through its stdin.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from ...plan.errors import PlanError
from ...plan.model import Plan
from ..base import SECRET_VARIABLE
from . import step

_TIMEOUT = 60.0


def run_step(plan: Plan, command: Sequence[str], port: int, tie_to_us: Callable[[], None]) -> int:
    """Returns the job's exit code."""
    settings = plan.settings
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    taken = {*plan.stop_signals, settings.warning_signal, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, taken)
    with tempfile.TemporaryDirectory(prefix="rankwarden-") as folder:
        ending_file = Path(folder, "ending.json")
        srun = _start_srun(command, {step.PORT_VARIABLE: str(port), step.ENDING_VARIABLE: str(ending_file)}, tie_to_us)
        told_to_stop = False
        while srun.poll() is None:
            if (signum := signal.sigwait(taken)) != signal.SIGCHLD and srun.stdin:
                told_to_stop |= signum in plan.stop_signals and signum != settings.warning_signal
                with contextlib.suppress(OSError):
                    os.write(srun.stdin.fileno(), b"%d\n" % signum)
        try:
            ending = json.loads(ending_file.read_text())
        except (OSError, ValueError):
            return 128 - srun.returncode if srun.returncode < 0 else srun.returncode
    if ending["outcome"] == "preempted" and not told_to_stop:
        _requeue(settings.max_requeues)
    return int(ending["exit_code"])


def _start_srun(
    command: Sequence[str], variables: dict[str, str], tie_to_us: Callable[[], None]
) -> "subprocess.Popen[bytes]":
    nodes = os.environ["SLURM_JOB_NUM_NODES"]
    options = [
        f"--nodes={nodes}",
        f"--ntasks={nodes}",
        "--ntasks-per-node=1",
        "--whole",
        *["--cpu-bind=none"] * ("SLURM_CPUS_PER_TASK" in os.environ),
        "--export=ALL",
        "--input=all",
        # The supervisors end each other, in order, and know whose exit code counts.
        "--kill-on-bad-exit=0",
        "--wait=0",
        "--no-kill",
    ]

    def prepare() -> None:
        tie_to_us()
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    env = {SECRET_VARIABLE: os.urandom(32).hex(), **os.environ, **variables}
    try:
        # In a session of its own, it is out of reach of `scancel --full` and of the terminal.
        return subprocess.Popen(
            ["srun", *options, *command], stdin=subprocess.PIPE, env=env, start_new_session=True, preexec_fn=prepare
        )
    except OSError as error:
        raise PlanError(f"cannot run srun: {error.strerror}") from None


def _requeue(limit: int) -> None:
    job, requeues = step.own_job(os.environ), int(os.environ.get("SLURM_RESTART_COUNT") or 0)
    if requeues >= limit:
        _say(f"not requeueing job {job}: it has been requeued {requeues} times, and --max-requeues is {limit}")
        return
    try:
        # A requeue would revive a job that has just been cancelled.
        state = _output_of(step.state_query(os.environ))
        if state != "RUNNING" or signal.SIGTERM in signal.sigpending():
            _say(f"not requeueing job {job}: Slurm is already ending it")
            return
        _say(f"requeueing job {job} ({requeues + 1} of {limit})")
        _output_of(["scontrol", "requeue", job])
    except subprocess.CalledProcessError as error:
        # The requeue's own SIGTERM may get to scontrol before it has exited.
        if error.returncode > 0:
            _say(f"cannot requeue job {job}: {error.stderr.strip()}")
    except (OSError, subprocess.TimeoutExpired) as error:
        _say(f"cannot requeue job {job}: {error}")


def _output_of(command: Sequence[str]) -> str:
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True, timeout=_TIMEOUT
    )
    return done.stdout.strip()


def _say(text: str) -> None:
    print(f"rankwarden: {text}", file=sys.stderr, flush=True)
