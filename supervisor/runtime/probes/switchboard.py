"""The socket on which the job's own processes speak to the supervisor."""

import asyncio
import contextlib
import os
import select
import signal
import socket
import time
from collections.abc import Callable

import msgspec

from ...core.progress import Counts
from ...inside.channel import LONGEST_MESSAGE
from ...system import family, procfs
from ...system.peers import peer_of
from ...system.procfs import Sighting
from ..processes import Processes, Tree
from . import messages

_LONGEST_DUMP = 256 * 1024
# So that a process that never stops talking cannot hold the loop.
_MOST_ROUNDS = 200


class Caller:
    """One connected Python process. The kernel, not the process, has told us who it is."""

    def __init__(self, connection: socket.socket, process: Sighting, tree: Tree) -> None:
        self.connection = connection
        self.process = process
        self.pid = process.pid
        self.tree = tree
        self.connected = True
        self.is_program = False
        self.answers = False
        self.worker: int | None = None
        self.inner_rank: int | None = None
        self.counts = Counts()
        #: The notices that it has sent, with `exiting` and `finalizing`.
        self.said: set[str] = set()
        #: The descriptors that came with the message in hand. Those that nobody takes are closed.
        self.attached: list[int] = []
        self.dump_file: int | None = None
        self._dump_read = 0

    def order(self, *words: object) -> None:
        with contextlib.suppress(OSError):
            self.connection.send(" ".join(map(str, words)).encode(), socket.MSG_NOSIGNAL)

    def signal(self, signum: int) -> None:
        family.send(self.process, signum)

    def read_dump(self) -> str:
        """What faulthandler has written since the last call."""
        text = b"" if self.dump_file is None else os.pread(self.dump_file, _LONGEST_DUMP, self._dump_read)
        self._dump_read += len(text)
        return text.decode(errors="replace")


class Switchboard:
    """Calls back with each message, and with None when a connection ends."""

    def __init__(self, processes: Processes, on_message: Callable[[Caller, messages.Message | None], None]) -> None:
        self.address = f"rankwarden-{os.urandom(12).hex()}"
        self._processes = processes
        self._on_message = on_message
        self._callers: dict[int, Caller] = {}
        self._draining = False
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._listener.bind(f"\0{self.address}")
        self._listener.listen(socket.SOMAXCONN)
        self._sources = select.epoll()
        # Edge-triggered, so that running out of descriptors does not turn into a busy loop.
        self._sources.register(self._listener, select.EPOLLIN | select.EPOLLET)
        asyncio.get_running_loop().add_reader(self._sources.fileno(), self.drain)

    def drain(self) -> None:
        """Take all that has been said. Call it before acting on an exit, which may have come after last words."""
        if self._draining:
            return
        self._draining = True
        try:
            for _ in range(_MOST_ROUNDS):
                if not (ready := self._sources.poll(0)):
                    break
                for descriptor, _ in ready:
                    if descriptor == self._listener.fileno():
                        self._accept_all()
                    elif caller := self._callers.get(descriptor):
                        self._read(caller)
        finally:
            self._draining = False

    def _accept_all(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                process = procfs.sight(peer_of(connection).pid)
                if process and (tree := self._processes.tree_of(process.pid)):
                    connection.setblocking(False)
                    self._callers[connection.fileno()] = Caller(connection, process, tree)
                    self._sources.register(connection, select.EPOLLIN)
                else:
                    connection.close()

    def _read(self, caller: Caller) -> None:
        try:
            data, attached, _, _ = socket.recv_fds(caller.connection, LONGEST_MESSAGE, 2)
        except (BlockingIOError, ConnectionResetError):
            return  # After a reset, which only says that an order went unread, its messages are still there.
        for descriptor in attached:
            os.set_inheritable(descriptor, False)
        caller.attached = attached
        try:
            self._deliver(caller, data)
        finally:
            while caller.attached:
                os.close(caller.attached.pop())

    def _deliver(self, caller: Caller, data: bytes) -> None:
        if not data:
            self._hang_up(caller)
        elif data == bytes([signal.SIGTERM]):
            # Written by Python's own C handler; see `inside/sigterm.py`.
            self._on_message(caller, messages.Notice(at=time.monotonic(), what="sigterm_pending"))
        elif len(data) > 1:
            try:
                message = messages.decode(data)
            except (msgspec.DecodeError, RecursionError):
                return
            if isinstance(message, messages.Hello) and caller.attached and caller.dump_file is None:
                caller.dump_file = caller.attached.pop()
            self._on_message(caller, message)

    def _hang_up(self, caller: Caller) -> None:
        del self._callers[caller.connection.fileno()]
        self._sources.unregister(caller.connection)
        caller.connection.close()
        caller.connected = False
        try:
            self._on_message(caller, None)
        finally:
            if caller.dump_file is not None:
                os.close(caller.dump_file)
                caller.dump_file = None
