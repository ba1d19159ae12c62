"""The socket on which the job's own processes speak to the supervisor."""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Callable, Mapping
from typing import Any

from ..system.peers import peer_of
from .processes import Processes, Tree

_LONGEST_MESSAGE = 256 * 1024


class Caller:
    """One connected process. The kernel, not the process, has told us who it is."""

    def __init__(self, connection: socket.socket, pid: int, tree: Tree) -> None:
        self.connection = connection
        self.pid = pid
        self.tree = tree

    def send(self, **message: object) -> None:
        with contextlib.suppress(OSError):
            self.connection.send(json.dumps(message).encode(), socket.MSG_NOSIGNAL)


class Switchboard:
    def __init__(self, processes: Processes, on_message: Callable[[Caller, Mapping[str, Any]], None]) -> None:
        self.address = f"rankwarden-{os.urandom(12).hex()}"
        self._loop = asyncio.get_running_loop()
        self._processes = processes
        self._on_message = on_message
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._listener.bind(f"\0{self.address}")
        self._listener.listen(socket.SOMAXCONN)
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError):
            connection, _ = self._listener.accept()
            pid = peer_of(connection).pid
            if tree := self._processes.tree_of(pid):
                connection.setblocking(False)
                self._loop.add_reader(connection.fileno(), self._read, Caller(connection, pid, tree))
            else:
                connection.close()

    def _read(self, caller: Caller) -> None:
        try:
            data = caller.connection.recv(_LONGEST_MESSAGE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._loop.remove_reader(caller.connection.fileno())
            caller.connection.close()
            return
        try:
            message = json.loads(data)
        except (ValueError, RecursionError):
            return
        if isinstance(message, dict):
            self._on_message(caller, message)
