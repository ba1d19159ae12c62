"""The process that the user starts. It passes signals on, and clears up if the supervisor dies."""

import contextlib
import importlib
import math
import os
import select
import signal
import sys
import time
from typing import Any, NoReturn

from ...system import descendants, linux, procfs, shortage
from ...system.cgroup import Cgroup
from ...system.signals import SignalQueue
from ...system.terminal import TerminalModes
from ..link import Link
from ..startup.run import Run, signals_to_take

_WAKE_UP_TIME = 2.0
#: A supervisor cannot exit while one of its threads waits for a frozen disk, and we leave without it.
_EXIT_WAIT = 1.0
#: A process that is forked during one pass is killed by the next.
_FENCE_PASSES = 3


def guard(run: Run, ready_pipe: int | None = None) -> NoReturn:
    """Run the job and exit as it does. A byte is written to `ready_pipe` once it is ready."""
    signals = SignalQueue(signals_to_take(run.plan))
    shortage.reserve_descriptors()
    terminal = TerminalModes()
    # After `helper & exec rankwarden ...`, or as PID 1, some of our children are not the job's.
    has_other_children = os.getpid() == 1 or bool(descendants.own_children())
    linux.become_subreaper()
    # The cgroup's cleaner runs once both of us have closed this.
    cleaners_end, _ = os.pipe()

    link, supervisor_link = Link.pair()
    supervisor = fork_or_refuse()
    if supervisor == 0:
        link.close()
        os.close(cleaners_end)
        _become_supervisor(run, supervisor_link, signals)
    supervisor_link.close()
    wants_cgroup = run.plan.settings.cgroup and run.host.allows_cgroup
    cgroup = Cgroup.create(f"rankwarden-{run.job_id}", cleaners_end) if wants_cgroup else None
    os.close(cleaners_end)
    contained = cgroup is not None and cgroup.add_process(supervisor)
    link.send(cgroup=cgroup.path if cgroup and contained else None, guardian=os.getpid())

    status, ending = _relay(run, link, signals, supervisor, ready_pipe)

    def is_ours(pid: int) -> bool:
        if cgroup and pid == cgroup.cleaner_pid:
            return False
        return not has_other_children or descendants.tagged_by(pid, supervisor)

    if cgroup:
        cgroup.kill()
    # A supervisor that ended normally has already waited for stuck processes.
    descendants.clear(is_ours, timeout=1.0 if ending else run.plan.settings.kill_timeout)
    if cgroup:
        cgroup.remove()
    terminal.restore()
    if ending is None:
        shortage.release_descriptors()
        shortage.import_module(".postmortem", __package__)
        from .postmortem import report_lost_supervisor

        os._exit(report_lost_supervisor(run, status))
    if ending["die_by"]:
        linux.die_by(ending["die_by"])
    os._exit(ending["exit_code"])


def fork_or_refuse() -> int:
    try:
        return shortage.retry(os.fork)
    except OSError as error:
        print(f"rankwarden: cannot start a process: {error.strerror}", file=sys.stderr)
        os._exit(126)


def _become_supervisor(run: Run, link: Link, signals: SignalQueue) -> NoReturn:
    try:
        # So that neither the terminal's signals nor a SIGKILL to the guardian's process group reach it.
        os.setsid()
        # If the guardian dies, wake a suspended supervisor, so that it sees the closed link.
        linux.signal_on_parent_death(signal.SIGCONT)
        # Meanwhile the guardian moves us to the cgroup, which has to come before our first child.
        importlib.import_module("asyncio")
        if hello := link.receive(wait=True):
            from ..startup.early_server import start_early

            fork_server = start_early(run.plan)
            from ..supervisor import supervise

            supervise(run, link, signals, hello, fork_server)
    except BaseException:
        shortage.release_descriptors()
        from .postmortem import record_internal_error

        record_internal_error(run, sys.exc_info()[1])
        os._exit(1)
    os._exit(0)


def _relay(
    run: Run, link: Link, signals: SignalQueue, supervisor: int, ready_pipe: int | None
) -> tuple[int, dict[str, Any] | None]:
    """Runs until the supervisor exits. Returns its status, and the job's ending if it sent one."""
    status, ending = None, None
    fence_passed, not_before, leave_at = math.inf, 0.0, math.inf
    while status is None and time.monotonic() < leave_at:
        fence = math.inf if link.fence == fence_passed else max(link.fence, not_before)
        timeout = None if min(fence, leave_at) == math.inf else max(0, min(fence, leave_at) - time.monotonic())
        select.select([signals.fileno(), *[link.fileno()] * link.is_open], [link] * link.has_unsent, [], timeout)
        link.flush()
        for received in signals.take():
            if received.signum != signal.SIGCHLD:
                link.send(signal=received)
            elif (found := reap_children(supervisor)) is not None:
                status = found
        while message := link.receive():
            ending = message.get("ending", ending)
            if "relay" in message:
                run.host.relay(message["relay"])
            if "summary" in message:
                run.host.keep_summary(message["summary"])
            if "ready" in message and ready_pipe is not None:
                with contextlib.suppress(BrokenPipeError):
                    os.write(ready_pipe, b".")
            if "exiting" in message:
                leave_at = time.monotonic() + _EXIT_WAIT
        now, fence = time.monotonic(), link.fence
        if status is None and fence != fence_passed and (late := now - max(fence, not_before)) >= 0:
            if late > _WAKE_UP_TIME / 4:
                # We were suspended too, so the supervisor gets time to renew its lease first.
                not_before = now + _WAKE_UP_TIME
            else:
                fence_passed = fence
                _kill_job(supervisor)
    return status or 0, ending


def _kill_job(supervisor: int) -> None:
    """The supervisor is frozen, and the other nodes are about to go on without this one."""
    for _ in range(_FENCE_PASSES):
        descendants.kill_trees(procfs.child_lister()(supervisor))


def reap_children(wanted: int) -> int | None:
    """Returns the status of that one, if it was among them."""
    status = None
    try:
        while (waited := os.waitpid(-1, os.WNOHANG))[0]:
            if waited[0] == wanted:
                status = os.waitstatus_to_exitcode(waited[1])
    except ChildProcessError:
        pass
    return status
