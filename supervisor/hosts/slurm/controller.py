"""Runs scontrol outside the supervisor. Every function here blocks, and expects the stop signals to be blocked."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Sequence

from ...plan.errors import PlanError
from . import queries
from .queries import Component

#: For one command. Slurm's own limit on a message is 10 s by default.
_TIMEOUT = 15.0
#: How long a command is tried again, when the job's future rests on it.
PATIENCE = 120.0
_FIRST_PAUSE = 0.5
_LAST_WORDS = re.compile("disabled|only batch jobs|denied|invalid (job|user)|not found", re.IGNORECASE)
_STOPS = {signal.SIGTERM, signal.SIGINT}


class NoAnswer(Exception):
    pass


def components(patience: float) -> list[Component]:
    """Empty if Slurm does not answer."""
    try:
        return queries.components_in(answer_to(queries.job_query(os.environ), patience), os.environ)
    except PlanError:
        return []


def answer_to(command: Sequence[str], patience: float) -> str:
    """Empty if the command keeps failing."""
    try:
        return insist_on(command, patience)
    except NoAnswer:
        return ""


def insist_on(command: Sequence[str], patience: float) -> str:
    """Runs the command until it succeeds, is refused for good, the time is up, or we are told to stop."""
    deadline, pause = time.monotonic() + patience, _FIRST_PAUSE
    while True:
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT
            )
        except (FileNotFoundError, PermissionError) as error:
            raise NoAnswer(f"cannot run {command[0]}: {error.strerror}") from None
        except (OSError, subprocess.TimeoutExpired) as error:
            problem = str(error)
        else:
            if done.returncode == 0:
                return done.stdout
            problem = done.stderr.strip() or f"{command[0]} exited with {done.returncode}"
        if _LAST_WORDS.search(problem) or time.monotonic() + pause > deadline or is_stopped_within(pause):
            raise NoAnswer(problem)
        pause *= 2


def await_stop() -> None:
    signal.sigwait(_STOPS)


def is_stopped_within(seconds: float) -> bool:
    if received := signal.sigtimedwait(_STOPS, seconds):
        # Leave it pending, for whoever looks next.
        signal.raise_signal(received.si_signo)
    return received is not None
