"""Which processes are the job's, and how to signal them without ever hitting a stranger.

A process is ours because the kernel says that it descends from us. As a subreaper we adopt every
orphan, so the whole job is always the trees under our own children. A tag only tells which part of
the job an orphan came from.
"""

import contextlib
import os
import resource
import signal
import time
from collections.abc import Callable, Iterable

from . import linux, procfs
from .procfs import ProcessInfo

# Linux has kept this limit but not enforced it since 2.4.25. That makes it a label which every
# descendant inherits, whatever it does to its session, environment or name.
_RLIMIT_LOCKS = 10  # `inside/warm/after_fork.py` sets it too, and cannot import this.
_TAGGED = 1 << 62


def make_tag(supervisor_pid: int, serial: int) -> int:
    return _TAGGED | supervisor_pid << 32 | serial


def tagged_by(pid: int, supervisor_pid: int) -> bool:
    return (tag_of(pid) or 0) >> 32 == make_tag(supervisor_pid, 0) >> 32


def wear_tag(tag: int) -> None:
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(_RLIMIT_LOCKS, (tag, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def tag_of(pid: int) -> int | None:
    limit = procfs.read(f"/proc/{pid}/limits").partition(b"Max file locks")[2].split()
    return int(limit[0]) if limit and limit[0].isdigit() else None


def own_children() -> list[int]:
    return procfs.child_lister()(os.getpid())


def send(process: ProcessInfo, *signals: int) -> None:
    """Signal a descendant, unless its pid has since passed to another process."""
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


def kill_trees(children: Iterable[int]) -> list[ProcessInfo]:
    """SIGKILL these children of ours and their descendants. What forks meanwhile comes to us next."""
    killed = procfs.trees(children)
    for process in killed:
        if process.session == process.pid and process.parent == os.getpid():
            # An unreaped child pins its group's id, and killing a group cannot be outrun by forking.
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
