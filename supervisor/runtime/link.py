"""The socket between guardian and supervisor. Each learns of the other's death when it closes."""

import collections
import json
import math
import mmap
import socket
from collections.abc import Callable
from typing import Any

from ..system.shortage import is_shortage


class Link:
    """It never blocks and never drops a message. While `has_unsent`, its owner calls `flush` when it is writable."""

    def __init__(self, end: socket.socket, shared: mmap.mmap) -> None:
        self.is_open = True
        self.on_unsent: Callable[[], None] = lambda: None
        self._socket = end
        self._unsent: collections.deque[bytes] = collections.deque()
        self._fence = memoryview(shared).cast("d")

    @classmethod
    def pair(cls) -> tuple["Link", "Link"]:
        one, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        shared = mmap.mmap(-1, 8)
        memoryview(shared).cast("d")[0] = math.inf
        return cls(one, shared), cls(other, shared)

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def fence(self) -> float:
        """When the guardian is to kill the group. In shared memory, so that after Ctrl-Z it never sees an old time."""
        return self._fence[0]

    def set_fence(self, moment: float | None) -> None:
        earlier, self._fence[0] = self.fence, math.inf if moment is None else moment
        if self.fence < earlier:
            self.send(wake=True)

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def send(self, **message: object) -> None:
        data = json.dumps(message).encode()
        # A third in a row adds nothing. Without this, the watchdog's messages to a suspended peer would pile up.
        if len(self._unsent) < 2 or not data == self._unsent[-1] == self._unsent[-2]:
            self._unsent.append(data)
        self.flush()
        if self._unsent:
            self.on_unsent()

    def flush(self) -> None:
        while self._unsent:
            try:
                self._socket.send(self._unsent[0], socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
            except OSError as error:
                if is_shortage(error):
                    return
            self._unsent.popleft()

    def receive(self, wait: bool = False) -> dict[str, Any] | None:
        try:
            data = self._socket.recv(65536, 0 if wait else socket.MSG_DONTWAIT)
        except BlockingIOError:
            return None
        except ConnectionResetError:
            # The peer died with messages of ours unread. Its own last messages can still be read.
            return self.receive()
        self.is_open = bool(data)
        return json.loads(data) if data else None

    def close(self) -> None:
        self._socket.close()
