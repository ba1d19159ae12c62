"""Finds the job's processes, and signals them without ever signalling an unrelated one.

A process belongs to the job only if the kernel says that it descends from us. As a subreaper we adopt every orphan,
so the job is always the trees under our own children. A tag only tells which unit an orphan came from.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterable

from . import linux, procfs
from .procfs import ProcessInfo

_TAGGED = 1 << 62


def make_tag(supervisor_pid: int, serial: int) -> int:
    return _TAGGED | supervisor_pid << 32 | serial


def tagged_by(pid: int, supervisor_pid: int) -> bool:
    return (tag_of(pid) or 0) >> 32 == make_tag(supervisor_pid, 0) >> 32


def tag_of(pid: int) -> int | None:
    """`before_exec.py` puts it in this limit."""
    limit = procfs.read(f"/proc/{pid}/limits").partition(b"Max file locks")[2].split()
    return int(limit[0]) if limit and limit[0].isdigit() else None


def own_children() -> list[int]:
    return procfs.child_lister()(os.getpid())


def lineage(pid: int) -> list[ProcessInfo]:
    """The process and its ancestors, up to a child of ours. Empty if it does not descend from us."""
    found = []
    while process := procfs.info_of(pid):
        found.append(process)
        if (pid := process.parent) == os.getpid():
            return found
    return []


def send(process: ProcessInfo, *signals: int) -> None:
    """Signal a descendant, unless its pid has since been reused."""
    pidfd = linux.open_pidfd(process.pid)
    try:
        if (now := procfs.info_of(process.pid)) and now.identity == process.identity:
            for signum in signals:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    if pidfd is None:
                        os.kill(process.pid, signum)
                    else:
                        signal.pidfd_send_signal(pidfd, signum)
    finally:
        if pidfd is not None:
            os.close(pidfd)


def send_to_child(pid: int, *signals: int) -> None:
    """For a child that we have not reaped, whose pid cannot have been reused."""
    for signum in signals:
        with contextlib.suppress(PermissionError):
            os.kill(pid, signum)


def pass_on(process: ProcessInfo, signum: int) -> None:
    """Signal a guardian so that it can tell this from the same signal sent to it directly, and count the two as one."""
    if (now := procfs.info_of(process.pid)) and now.identity == process.identity:
        linux.queue_signal(process.pid, signum)


def kill_trees(children: Iterable[int]) -> list[ProcessInfo]:
    """SIGKILL these children of ours and their descendants.

    A process that is forked meanwhile becomes our child, and the next call kills it.
    """
    killed = procfs.trees(children)
    for process in killed:
        if process.session == process.pid and process.parent == os.getpid():
            # The group's id cannot be reused while our child is unreaped, and killpg also reaches members that are
            # being forked.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        send(process, signal.SIGKILL)
    return killed


def clear(is_ours: Callable[[int], bool], timeout: float) -> list[ProcessInfo]:
    """Kill and reap our children until none is left. Returns those that outlive the timeout."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    deadline = time.monotonic() + timeout
    while children := list(filter(is_ours, own_children())):
        killed = kill_trees(children)
        if (remaining := deadline - time.monotonic()) <= 0:
            return killed
        if not [pid for pid in children if os.waitpid(pid, os.WNOHANG)[0]]:
            signal.sigtimedwait([signal.SIGCHLD], min(remaining, 0.1))
    return []
