"""Telling of the job's end when its supervisor has died. The guardian has no loop, and nothing else to do."""

import contextlib
import os
import signal
import subprocess
import time

from ... import frameworks
from ...core.records.journal_format import Record
from ...plan.commands import Hook
from ...report.notices import Notices
from ...report.record import JobRecord
from ...system import descendants
from ...system.spawn import Launch, SpawnError, spawn
from ..startup.run import Run
from ..units.launching import Launcher
from .command import launch_for

_LONGEST_RUN, _KILL_WAIT = 2.5, 1.0


def tell_of_lost_supervisor(hook: Hook, run: Run, job: JobRecord, ending: Record) -> None:
    launcher = Launcher(run, frameworks.load(run.plan.settings.framework), probe_address="")
    launcher.ports = job.ports
    for notice in Notices(job).of(ending, job.step):
        with contextlib.suppress(OSError, SpawnError), launch_for(notice, hook, launcher) as launch:
            _run(launch, min(hook.timeout, _LONGEST_RUN))


def _run(launch: Launch, timeout: float) -> None:
    until = time.monotonic() + timeout
    child = spawn(launch, subprocess.DEVNULL, subprocess.DEVNULL, descendants.make_tag(os.getpid(), 1))
    while not os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) and time.monotonic() < until:
        signal.sigtimedwait([signal.SIGCHLD], max(0, until - time.monotonic()))
    descendants.clear(lambda pid: pid == child.pid or descendants.tagged_by(pid, os.getpid()), _KILL_WAIT)
    child.kill_pipe.close()
    child.close()
