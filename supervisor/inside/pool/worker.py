"""A pool worker, from its launch to torch's worker loop. It is a fork of the template, or else a fresh Python."""

from __future__ import annotations

import marshal
import os
import sys

from .. import channel, probe
from ..compat.cpython import c_socket, processes
from ..compat.cpython.signals import c_signal
from ..connection import receive_with_descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

#: The kernel passes at most 253 descriptors in one message.
DESCRIPTORS_A_MESSAGE = 200


class Start:
    def __init__(self, line: int, descriptors: list[int] | None = None) -> None:
        #: The worker has what it needs from the rank, and cannot start again.
        self.is_over = False
        self._line = line
        #: Kept as they came, while their copies are used up.
        self._descriptors = descriptors or _receive_all(line)

    def take_the_ranks_place(self) -> None:
        parcel, stdout, stderr, *_ = self._descriptors
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        self._parcel = open(os.dup(parcel), "rb")  # noqa: SIM115
        self._parcel.seek(0)
        self._rank = marshal.load(self._parcel)
        os.environ.clear()
        os.environ.update(self._rank["env"])
        os.sched_setaffinity(0, self._rank["cpus"])

    def again_in_a_fresh_python(self) -> NoReturn:
        """A preloaded library might have loaded differently there."""
        for descriptor in (self._line, *self._descriptors):
            os.set_inheritable(descriptor, True)
        command = channel.WORKER_COMMAND.format(f"{self._line}, {self._descriptors}")
        os.execve(sys.executable, [sys.executable, "-u", "-c", command], self._rank["env"])

    def run(self) -> int:
        """Returns the exit status."""
        c_signal.pthread_sigmask(c_signal.SIG_SETMASK, [c_signal.SIGTERM])
        for descriptor in (self._line, *self._descriptors):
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
            spawn.prepare(pickle.load(self._parcel))
            worker = pickle.load(self._parcel)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            return 1
        delattr(current, processes.IS_IMPORTING_MAIN)
        self.is_over = True
        self._parcel.close()
        for descriptor in self._descriptors:
            os.close(descriptor)
        return int(processes.child_main_of(worker)(self._line))


def main(line: int, descriptors: list[int] | None = None) -> NoReturn:
    start = Start(line, descriptors)
    start.take_the_ranks_place()
    sys.exit(start.run())


def _receive_all(line: int) -> list[int]:
    """The rank sends the descriptors in several packets, and marks all but the last with `+`."""
    connection = c_socket.socket(fileno=line)
    descriptors, mark = [], b"+"
    while mark == b"+":
        mark, received = receive_with_descriptors(connection, 1, DESCRIPTORS_A_MESSAGE)
        descriptors += received
    connection.detach()
    return descriptors
