"""A pool worker, from its launch to torch's worker loop. It is a fork of the template, or else a fresh Python."""

from __future__ import annotations

import marshal
import os
import sys

from .. import channel, probe
from ..compat.cpython import c_socket, processes
from ..compat.cpython.signals import c_signal
from ..connection import DESCRIPTORS_PER_MESSAGE, receive_with_descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


class WorkerStart:
    def __init__(self, rank_socket: int, descriptors: list[int] | None = None) -> None:
        #: The worker has what it needs from the rank, and cannot start again.
        self.is_over = False
        self._rank_socket = rank_socket
        #: Only copies are used, so that these can still be passed to a fresh Python.
        self._descriptors = descriptors or _receive_all(rank_socket)

    def copy_rank_settings(self) -> None:
        payload, stdout, stderr, *_ = self._descriptors
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        self._payload = open(os.dup(payload), "rb")  # noqa: SIM115
        self._payload.seek(0)
        self._rank_settings = marshal.load(self._payload)
        os.environ.clear()
        os.environ.update(self._rank_settings["env"])
        os.sched_setaffinity(0, self._rank_settings["cpus"])

    def exec_fresh_python(self) -> NoReturn:
        """For when a preloaded library might have loaded differently in a fresh Python."""
        for descriptor in (self._rank_socket, *self._descriptors):
            os.set_inheritable(descriptor, True)
        command = channel.WORKER_COMMAND.format(f"{self._rank_socket}, {self._descriptors}")
        os.execve(sys.executable, [sys.executable, "-u", "-c", command], self._rank_settings["env"])

    def run(self) -> int:
        """Returns the exit status."""
        c_signal.pthread_sigmask(c_signal.SIG_SETMASK, [c_signal.SIGTERM])
        for descriptor in (self._rank_socket, *self._descriptors):
            os.set_inheritable(descriptor, False)
        if not probe.active:
            probe.attach()
        import pickle
        from multiprocessing import current_process, resource_tracker, spawn

        from . import process

        tracker, *process.inherited[:] = map(os.dup, self._descriptors[3:])
        processes.use_parents_tracker(resource_tracker, tracker)
        current = current_process()
        setattr(current, processes.IS_IMPORTING_MAIN, True)
        try:
            spawn.prepare(pickle.load(self._payload))
            worker = pickle.load(self._payload)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            return 1
        delattr(current, processes.IS_IMPORTING_MAIN)
        self.is_over = True
        self._payload.close()
        for descriptor in self._descriptors:
            os.close(descriptor)
        return int(processes.child_main_of(worker)(self._rank_socket))


def main(rank_socket: int, descriptors: list[int] | None = None) -> NoReturn:
    start = WorkerStart(rank_socket, descriptors)
    start.copy_rank_settings()
    sys.exit(start.run())


def _receive_all(rank_socket: int) -> list[int]:
    """The rank sends the descriptors in several packets, and marks all but the last with `+`."""
    connection = c_socket.socket(fileno=rank_socket)
    descriptors, mark = [], b"+"
    while mark == b"+":
        mark, received = receive_with_descriptors(connection, 1, DESCRIPTORS_PER_MESSAGE)
        descriptors += received
    connection.detach()
    return descriptors
