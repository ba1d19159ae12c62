"""The socket on which the job's own processes speak to the supervisor."""

import asyncio
import os
import select
import signal
import socket
import time
from collections.abc import Callable

import msgspec

from ...core.records import probe_messages as messages
from ...inside.channel import LONGEST_MESSAGE
from ...inside.connection import NEW_SPOOL
from ...system import procfs
from ...system.peers import peer_of
from ...system.procfs import Sighting
from ..errors import guarded
from ..processes.children import Processes, Tree
from ..processes.probe_client import Caller
from ..processes.spool import Spool

# So that a job that never stops talking or forking cannot hold the loop. Each is more than usually waits.
_MOST_PACKETS, _MOST_CALLERS = 4096, 8192


class Switchboard:
    """Calls back with each message, and with None when a connection ends."""

    def __init__(self, processes: Processes, on_message: Callable[[Caller, messages.Message | None], None]) -> None:
        self.address = f"rankwarden-{os.urandom(12).hex()}"
        self._processes = processes
        self._on_message = on_message
        self._callers: dict[int, Caller] = {}
        self._by_process: dict[tuple[int, int], Caller] = {}
        self._draining = False
        self._has_missed_some = False
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._listener.bind(f"\0{self.address}")
        self._listener.listen(socket.SOMAXCONN)
        self._sources = select.epoll()
        # Edge-triggered, so that running out of descriptors does not turn into a busy loop.
        self._sources.register(self._listener, select.EPOLLIN | select.EPOLLET)
        asyncio.get_running_loop().add_reader(self._sources.fileno(), self.drain)

    def drain(self) -> None:
        """Take all that has been said. Call it before acting on an exit, which may have come after last words."""
        self._drain()

    def hear_all(self) -> bool:
        """Drain, and say whether every message so far is known to have been taken."""
        return self._drain() and not self._has_missed_some

    def _drain(self) -> bool:
        if self._draining:
            return False
        self._draining = True
        try:
            complete = self._accept_all()
            for descriptor, _ in self._sources.poll(0, len(self._callers) + 1):
                if descriptor == self._listener.fileno():
                    complete &= self._accept_all()
                elif caller := self._callers.get(descriptor):
                    complete &= self._read(caller)
            return complete
        finally:
            self._draining = False

    def _accept_all(self) -> bool:
        """Returns whether nobody is left waiting."""
        for _ in range(_MOST_CALLERS):
            try:
                self._admit(self._listener.accept()[0])
            except OSError as error:
                return isinstance(error, BlockingIOError)
        asyncio.get_running_loop().call_soon(self.drain)
        return False

    def _admit(self, connection: socket.socket) -> None:
        peer = peer_of(connection)
        process = procfs.sight(peer.pid)
        tree = process and self._processes.tree_of(process.pid)
        if not tree and peer.uid != os.geteuid():
            # One that has gone may have been the job's, under another user.
            self._has_missed_some |= process is None
            connection.close()
            return
        if process and (earlier := self._by_process.get(process.identity)):
            # It has closed that connection, by exec or otherwise, and what it said there comes first.
            self._read(earlier)
            if earlier.connected:
                self._hang_up(earlier)
        # One that has gone may have been the job's. It speaks for no unit, but can keep a segment from deletion.
        process = process or Sighting(peer.pid, 0, 0, 0, "Z", "")
        tree = tree or Tree(on_exit=lambda _: None, on_empty=lambda: None, whole=False)
        connection.setblocking(False)
        caller = self._callers[connection.fileno()] = self._by_process[process.identity] = Caller(
            connection, process, tree
        )
        self._sources.register(connection, select.EPOLLIN)
        self._read(caller)

    def _read(self, caller: Caller) -> bool:
        """Returns whether it has nothing more to say for now."""
        for _ in range(_MOST_PACKETS):
            # Measured first: if the socket is then empty, nothing older than this part of the spool is unread.
            spooled = caller.spool.size if caller.spool else 0
            try:
                data, attached, _, _ = socket.recv_fds(caller.connection, LONGEST_MESSAGE, 2)
            except ConnectionResetError:
                continue  # That only says that an order went unread. Its messages are still there.
            except BlockingIOError:
                self._read_spool(caller, spooled)
                return True
            if not data:
                self._hang_up(caller)
                return True
            for descriptor in attached:
                os.set_inheritable(descriptor, False)
            try:
                self._take_packet(caller, data, attached)
            finally:
                while attached:
                    os.close(attached.pop())
        # The socket may be empty just now, and then nothing else would bring us back to the spool.
        asyncio.get_running_loop().call_soon(self._read_on, caller)
        return False

    def _read_on(self, caller: Caller) -> None:
        self._draining = True
        try:
            if caller.connected:
                self._read(caller)
        finally:
            self._draining = False

    def _take_packet(self, caller: Caller, data: bytes, attached: list[int]) -> None:
        if data == NEW_SPOOL:
            self._close_spool(caller)
            caller.spool = Spool(attached.pop()) if attached else None
            # We had no descriptor free to take it.
            self._has_missed_some |= caller.spool is None
        elif data == bytes([signal.SIGTERM]):
            # Written by Python's own C handler; see `inside/sigterm.py`.
            self._deliver(caller, messages.Notice(at=time.monotonic(), what="sigterm_pending"))
        elif message := _decode(data):
            self._read_spool(caller, message.spooled)
            if isinstance(message, messages.Hello) and attached and caller.dump_file is None:
                caller.dump_file = attached.pop()
            caller.attached = attached
            self._deliver(caller, message)

    def _read_spool(self, caller: Caller, until: int) -> None:
        try:
            for message in filter(None, map(_decode, caller.spool.lines(until) if caller.spool else ())):
                self._deliver(caller, message)
        except OSError:
            self._has_missed_some = True

    def _close_spool(self, caller: Caller) -> None:
        if spool := caller.spool:
            self._read_spool(caller, spool.size)
            spool.close()
            caller.spool = None

    def _deliver(self, caller: Caller, message: messages.Message | None) -> None:
        """An error over one message must not cost us those behind it."""
        with guarded():
            self._on_message(caller, message)

    def _hang_up(self, caller: Caller) -> None:
        self._close_spool(caller)
        del self._callers[caller.connection.fileno()]
        self._by_process.pop(caller.process.identity, None)
        self._sources.unregister(caller.connection)
        caller.connection.close()
        caller.connected = False
        self._deliver(caller, None)
        if caller.dump_file is not None:
            os.close(caller.dump_file)
            caller.dump_file = None


def _decode(data: bytes) -> messages.Message | None:
    try:
        return messages.decode(data) if len(data) > 1 else None
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
        return None
