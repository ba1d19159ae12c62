"""A multiprocessing.Process that the supervisor starts. It is pickled and prepared exactly as under `spawn`."""

from __future__ import annotations

import contextlib
import marshal
import os
import signal
import socket
import sys
from multiprocessing import connection, context, reduction, resource_tracker, spawn

from .. import channel
from ..compat.cpython.processes import set_launcher
from ..connection import DESCRIPTORS_PER_MESSAGE
from ..stacks import anonymous_file

#: In a worker: the descriptors that came with its pickle.
inherited: list[int] = []


class InheritedFd:
    def __init__(self, index: int) -> None:
        self._index = index

    def detach(self) -> int:
        return inherited[self._index]


class Popen:
    DupFd = InheritedFd

    def __init__(self, process: PoolProcess) -> None:
        self.returncode: int | None = None
        self._pid: int | None = None
        self._descriptors: list[int] = []
        with open(anonymous_file(), "w+b") as payload:
            context.set_spawning_popen(self)  # type: ignore[arg-type]
            try:
                marshal.dump({"env": dict(os.environ), "cpus": os.sched_getaffinity(0)}, payload)
                reduction.dump(spawn.get_preparation_data(process.name), payload)
                reduction.dump(process, payload)
            finally:
                context.set_spawning_popen(None)
            payload.seek(0)
            self._launch([payload.fileno(), 1, 2, resource_tracker.getfd() or 0, *self._descriptors])

    def _launch(self, descriptors: list[int]) -> None:
        # The supervisor sends the pid, and later the status, on the first socket. The second leads to the worker.
        self._supervisor_socket, supervisor_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._worker_socket, worker_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._supervisor_socket.setblocking(True)
        self.sentinel = self._supervisor_socket.fileno()
        with supervisor_end, worker_end:
            for first in range(0, len(descriptors), DESCRIPTORS_PER_MESSAGE):
                more = first + DESCRIPTORS_PER_MESSAGE < len(descriptors)
                socket.send_fds(
                    self._worker_socket, [b"+" if more else b"."], descriptors[first : first + DESCRIPTORS_PER_MESSAGE]
                )
            channel.send("worker_wanted", (supervisor_end.fileno(), worker_end.fileno()), python=sys.executable)

    def duplicate_for_child(self, descriptor: int) -> int:
        self._descriptors.append(descriptor)
        return len(self._descriptors) - 1

    @property
    def pid(self) -> int:
        """Asked for only when it is needed, so that all of a loader's workers start side by side."""
        if self._pid is None:
            self._pid = int(self._supervisor_socket.recv(32) or 0)
            if not self._pid:
                self.returncode = 1
                raise RuntimeError("rankwarden could not start a DataLoader worker")
        return self._pid

    def poll(self, timeout: float | None = 0) -> int | None:
        if self.returncode is None and self.pid and connection.wait([self._supervisor_socket], timeout):
            # Another thread may be asking too, so the status is left in the socket.
            self.returncode = int(self._supervisor_socket.recv(32, socket.MSG_PEEK) or 1)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        return self.poll(timeout)

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def close(self) -> None:
        self._supervisor_socket.close()
        self._worker_socket.close()

    def __del__(self) -> None:
        if hasattr(self, "_worker_socket"):
            self.close()

    def _signal(self, signum: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signum)


class PoolProcess(context.SpawnProcess):
    """Its `start` goes through the `Popen` above."""


set_launcher(PoolProcess, Popen)
