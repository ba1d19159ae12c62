"""One fork of a template, until it is a process of the job."""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Mapping, Sequence

from ...system import procfs
from ...system.linux import scratch_file
from ...system.spawn import KillPipe


class Fork:
    """It runs nothing of the user's until it is released, and ends if its socket closes before that."""

    def __init__(self) -> None:
        self.pid = 0
        self.kill_pipe = KillPipe()
        try:
            self._line, self.far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        except OSError:
            os.close(self.kill_pipe.far_end)
            self.kill_pipe.close()
            raise
        self._line.setblocking(False)
        self._is_instructed = False

    def instruct(self, request: Mapping[str, object], descriptors: Sequence[int]) -> None:
        """Send its command line, environment and descriptors. The message waits in the socket until it exists."""
        self._is_instructed = True
        try:
            with contextlib.suppress(ConnectionError):
                send_with_file(self._line, b".", json.dumps(request).encode(), [self.kill_pipe.far_end, *descriptors])
        finally:
            os.close(self.kill_pipe.far_end)

    async def await_pid(self) -> bool:
        with contextlib.suppress(OSError):
            self.pid = int(await asyncio.get_running_loop().sock_recv(self._line, 32) or 0)
        return bool(self.pid)

    def release(self) -> bool:
        """Let it run. False if it has died. Register it before returning to the loop, or its exit could be missed."""
        seen = procfs.info_of(self.pid)
        try:
            alive = bool(seen and seen.parent == os.getpid() and self._line.send(b"."))
        except OSError:
            alive = False
        self._line.close()
        if not alive:
            self.kill_pipe.close()
        return alive

    def discard(self) -> None:
        if not self._is_instructed:
            os.close(self.kill_pipe.far_end)
        self.far_end.close()
        self._line.close()
        self.kill_pipe.close()


def send_with_file(connection: socket.socket, kind: bytes, body: bytes, descriptors: Sequence[int] = ()) -> None:
    """The body goes in a file, since it can be larger than a message."""
    file = file_of(body)
    try:
        socket.send_fds(connection, [kind], [file, *descriptors], socket.MSG_NOSIGNAL)
    finally:
        os.close(file)


def file_of(contents: bytes) -> int:
    with open(scratch_file(), "w+b") as file:
        file.write(contents)
        file.seek(0)
        return os.dup(file.fileno())
