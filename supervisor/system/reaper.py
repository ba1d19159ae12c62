"""Reaps the supervisor's children. No other code in the supervisor may wait for a child."""

import contextlib
import os
import select

from . import linux, shortage


class Reaper:
    """Readable when a watched child has exited. Call `reap` then, and on SIGCHLD.

    SIGCHLD alone finds every exit. The pidfds add the order of the exits, which helps to find the culprit when
    several are reaped at once.
    """

    def __init__(self) -> None:
        self._exits = select.epoll()
        self._pidfd_of: dict[int, int] = {}
        self._pid_of: dict[int, int] = {}

    def fileno(self) -> int:
        return self._exits.fileno()

    def watch(self, pid: int) -> None:
        if (pidfd := linux.open_pidfd(pid)) is None:
            return
        with contextlib.suppress(OSError):
            if not shortage.is_near_limit(pidfd):
                self._exits.register(pidfd, select.EPOLLIN | select.EPOLLONESHOT)
                self._pidfd_of[pid], self._pid_of[pidfd] = pidfd, pid
                return
        os.close(pidfd)

    def reap(self) -> list[tuple[int, int]]:
        """(pid, status) of each dead child, including adopted ones. A negative status is a signal."""
        in_order = [self._wait(self._pid_of[pidfd]) for pidfd, _ in self._exits.poll(0)]
        return [*filter(None, in_order), *iter(lambda: self._wait(-1), None)]

    def _wait(self, wanted: int) -> tuple[int, int] | None:
        try:
            pid, status = os.waitpid(wanted, os.WNOHANG)
        except ChildProcessError:
            return None
        if pid == 0:
            return None
        if (pidfd := self._pidfd_of.pop(pid, None)) is not None:
            del self._pid_of[pidfd]
            self._exits.unregister(pidfd)
            os.close(pidfd)
        return pid, os.waitstatus_to_exitcode(status)
