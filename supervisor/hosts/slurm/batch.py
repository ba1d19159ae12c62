"""`rankwarden slurm`: the batch script's process. It starts one supervisor on each node, and requeues the job.

srun answers SIGTERM by killing the step, and passes other signals to more processes than we would
like. So it never gets one from us: what we have to tell the supervisors goes through its stdin.
"""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from ...core.records.outcome import Outcome
from ...plan.errors import PlanError
from ...plan.model import Plan
from ..base import SECRET_VARIABLE
from . import controller, queries, srun, step
from .queries import Component
from .requeue import StepEnding, requeue_if_due

#: How long scontrol is tried before the job starts without its answer.
_START_PATIENCE = 5.0
_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD}


class System(NamedTuple):
    """What this needs of `system/`, which a host may not import."""

    #: Has the calling child killed when we die.
    tie_to_us: Callable[[], None]
    #: Tries a start again while the machine is short of processes or memory.
    retry: Callable[[Callable[[], "subprocess.Popen[bytes]"]], "subprocess.Popen[bytes]"]


def read_allocation() -> list[Component]:
    """From here on, signals are kept for the supervisors."""
    if not os.environ.keys() >= {"SLURM_JOB_ID", "SLURM_JOB_NODELIST"}:
        raise PlanError("this is no Slurm allocation; use `rankwarden slurm` in a batch script, or under salloc")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    found = controller.components(_START_PATIENCE)
    return found if found and all(each.nodes for each in found) else queries.components_from_variables(os.environ)


def run_step(plan: Plan, allocation: Sequence[Component], command: Sequence[str], port: int, system: System) -> int:
    """Runs the srun command, and returns the job's exit code."""
    warning = plan.settings.warning_signal
    taken = {*_SIGNALS, *plan.stop_signals, warning}
    signal.pthread_sigmask(signal.SIG_BLOCK, taken)
    received = set()
    with _ending_file() as ending_file:
        variables = {step.PORT_VARIABLE: str(port), step.ENDING_VARIABLE: str(ending_file)}
        process = _start_srun(command, variables, system)
        while process.poll() is None:
            if (signum := signal.sigwait(taken)) != signal.SIGCHLD and process.stdin:
                received.add(signum)
                with contextlib.suppress(OSError):
                    os.write(process.stdin.fileno(), b"%d\n" % signum)
        code = 128 - process.returncode if process.returncode < 0 else process.returncode
        # The first node does not see our folder if it is another machine, or runs the job in a container.
        ending = StepEnding(code, Outcome.PREEMPTED if warning in received and code == 128 + warning else None)
        with contextlib.suppress(OSError, msgspec.DecodeError):
            told = msgspec.json.decode(ending_file.read_bytes(), type=StepEnding)
            # Under --standalone, the first node's success says nothing of the others.
            ending = told if plan.rendezvous or told.exit_code else ending
    told_to_stop = not (received - {warning}).isdisjoint(plan.stop_signals)
    requeue_if_due(ending, allocation, told_to_stop, plan.settings.max_requeues)
    return ending.exit_code


@contextlib.contextmanager
def _ending_file() -> Iterator[Path]:
    try:
        folder = tempfile.TemporaryDirectory(prefix="rankwarden-", ignore_cleanup_errors=True)
    except OSError:
        # With no room for it, srun's status has to do.
        yield Path(os.devnull)
    else:
        with folder as name:
            yield Path(name, "ending.json")


def _start_srun(command: Sequence[str], variables: Mapping[str, str], system: System) -> "subprocess.Popen[bytes]":
    def prepare() -> None:
        system.tie_to_us()
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    env = {SECRET_VARIABLE: os.urandom(32).hex(), **srun.environment(os.environ), **variables}

    def start() -> "subprocess.Popen[bytes]":
        # In a session of its own, it is out of reach of `scancel --full` and of the terminal.
        return subprocess.Popen(command, stdin=subprocess.PIPE, env=env, start_new_session=True, preexec_fn=prepare)

    try:
        return system.retry(start)
    except OSError as error:
        raise PlanError(f"cannot run srun: {error.strerror}") from None
