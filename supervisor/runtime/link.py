"""The socket between guardian and supervisor. Each learns of the other's death when it closes."""

import contextlib
import json
import socket
from typing import Any


class Link:
    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self.is_open = True

    @classmethod
    def pair(cls) -> tuple["Link", "Link"]:
        one, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return cls(one), cls(other)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, **message: object) -> None:
        # A peer that is frozen or dead must not block us.
        with contextlib.suppress(OSError):
            self._socket.send(json.dumps(message).encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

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
