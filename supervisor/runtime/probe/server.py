"""The socket that the job's probes connect to."""

import asyncio
import os
import select
import signal
import socket
import time
from collections.abc import Callable

import msgspec

from ...core.records import probe_messages as messages
from ...core.records.probe_messages import Fact
from ...inside.connection import NEW_SPOOL
from ...system import procfs
from ...system.peers import peer_of
from ...system.procfs import ProcessInfo
from ...system.shortage import is_near_limit
from ..errors import guarded
from ..processes.children import Processes, Tree
from ..processes.probe_client import ProbeClient
from ..processes.spool import Spool

# Limits for one call, so that a job that sends or forks without pause cannot block the loop.
_MOST_PACKETS, _MOST_CLIENTS = 4096, 8192
_SHORTAGE_PAUSE = 0.1


class ProbeServer:
    """Calls back with each message, and with None when a connection ends."""

    def __init__(
        self, processes: Processes, on_message: Callable[[ProbeClient, messages.Message | None], None]
    ) -> None:
        self.address = f"rankwarden-{os.urandom(12).hex()}"
        self._processes = processes
        self._on_message = on_message
        self._clients: dict[int, ProbeClient] = {}
        self._by_process: dict[tuple[int, int], ProbeClient] = {}
        self._draining = False
        self._has_missed_some = False
        self._accept_timer: asyncio.TimerHandle | None = None
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._listener.bind(f"\0{self.address}")
        self._listener.listen(socket.SOMAXCONN)
        self._sources = select.epoll()
        # Edge-triggered, so that running out of descriptors does not turn into a busy loop.
        self._sources.register(self._listener, select.EPOLLIN | select.EPOLLET)
        asyncio.get_running_loop().add_reader(self._sources.fileno(), self.drain)

    def drain(self) -> None:
        """Handle all waiting messages. Call it before acting on an exit, which may have followed a message."""
        self._drain()

    def drain_all(self) -> bool:
        """Drain, and return whether it is certain that no message has been missed."""
        return self._drain() and not self._has_missed_some

    def _drain(self) -> bool:
        if self._draining:
            return False
        self._draining = True
        try:
            complete = self._accept_all()
            for descriptor, _ in self._sources.poll(0, len(self._clients) + 1):
                if descriptor == self._listener.fileno():
                    complete &= self._accept_all()
                elif client := self._clients.get(descriptor):
                    complete &= self._read(client)
            return complete
        finally:
            self._draining = False

    def _accept_all(self) -> bool:
        """Returns whether the backlog is empty."""
        for _ in range(_MOST_CLIENTS):
            try:
                self._admit(self._listener.accept()[0])
            except BlockingIOError:
                return True
            except OSError:
                if self._accept_timer:
                    self._accept_timer.cancel()
                self._accept_timer = asyncio.get_running_loop().call_later(_SHORTAGE_PAUSE, self.drain)
                return False
        asyncio.get_running_loop().call_soon(self.drain)
        return False

    def _admit(self, connection: socket.socket) -> None:
        peer = peer_of(connection)
        process = procfs.info_of(peer.pid)
        tree = process and self._processes.tree_of(process.pid)
        if not tree and peer.uid != os.geteuid():
            # A process that has exited may have been the job's, running as another user.
            self._has_missed_some |= process is None
            connection.close()
            return
        if process and (earlier := self._by_process.get(process.identity)):
            # The process closed that connection, for example by exec. Its messages there come first.
            self._read(earlier)
            if earlier.connected:
                self._disconnect(earlier)
        if is_near_limit(connection.fileno()) and any(each.tree is tree for each in self._clients.values()):
            # The descriptors that are left are for stopping and restarting, and for each unit's first Python.
            self._has_missed_some = True
            connection.close()
            return
        # A process that has exited may have been the job's. It has no unit, but it can unregister a segment.
        process = process or ProcessInfo(peer.pid, 0, 0, 0, "Z", "")
        tree = tree or Tree(on_exit=lambda _: None, on_empty=lambda: None, whole=False)
        self._processes.check_start(tree)
        connection.setblocking(False)
        client = self._clients[connection.fileno()] = self._by_process[process.identity] = ProbeClient(
            connection, process, tree
        )
        self._sources.register(connection, select.EPOLLIN)
        self._read(client)

    def _read(self, client: ProbeClient) -> bool:
        """Returns whether all its messages have been read."""
        for _ in range(_MOST_PACKETS):
            # Measured first: if the socket is then empty, nothing older than this part of the spool is unread.
            spooled = client.spool.size if client.spool else 0
            try:
                data, attached, is_whole = client.peek()
            except ConnectionResetError:
                continue  # The process died with an order unread. Its messages can still be read.
            except BlockingIOError:
                self._read_spool(client, spooled)
                return True
            if not data:
                self._disconnect(client)
                return True
            try:
                if not is_whole and self._try_later(client, data):
                    return False
                client.drop_packet()
                self._take_packet(client, data, attached)
            finally:
                while attached:
                    os.close(attached.pop())
        # Continue later: if the socket is empty by now, no event would make us read the spool.
        asyncio.get_running_loop().call_soon(self._read_on, client)
        return False

    def _try_later(self, client: ProbeClient, data: bytes) -> bool:
        """For a packet whose descriptors we have no room for. Returns whether it stays in the socket."""
        if not isinstance(_decode(data), messages.Request) or not client.may_wait():
            return False
        if not client.is_paused:
            client.is_paused = True
            # The end of the connection is still reported.
            self._sources.modify(client.connection, 0)
            asyncio.get_running_loop().call_later(_SHORTAGE_PAUSE, self._resume, client)
        return True

    def _resume(self, client: ProbeClient) -> None:
        client.is_paused = False
        if client.connected:
            self._sources.modify(client.connection, select.EPOLLIN)

    def _read_on(self, client: ProbeClient) -> None:
        self._draining = True
        try:
            if client.connected:
                self._read(client)
        finally:
            self._draining = False

    def _take_packet(self, client: ProbeClient, data: bytes, attached: list[int]) -> None:
        if data == NEW_SPOOL:
            self._close_spool(client)
            client.spool = Spool(attached.pop()) if attached else None
            # We had no descriptor free to take it.
            self._has_missed_some |= client.spool is None
        elif data == bytes([signal.SIGTERM]):
            # Written by Python's own C handler; see `inside/sigterm.py`.
            self._deliver(client, messages.Notice(at=time.monotonic(), what=Fact.SIGTERM_PENDING))
        elif message := _decode(data):
            self._read_spool(client, message.spooled)
            if isinstance(message, messages.Hello) and attached and client.dump_file is None:
                client.dump_file = attached.pop()
            client.attached = attached
            self._deliver(client, message)

    def _read_spool(self, client: ProbeClient, until: int) -> None:
        try:
            for message in filter(None, map(_decode, client.spool.lines(until) if client.spool else ())):
                self._deliver(client, message)
        except OSError:
            self._has_missed_some = True

    def _close_spool(self, client: ProbeClient) -> None:
        if spool := client.spool:
            self._read_spool(client, spool.size)
            spool.close()
            client.spool = None

    def _deliver(self, client: ProbeClient, message: messages.Message | None) -> None:
        """An error over one message must not lose the ones behind it."""
        with guarded():
            self._on_message(client, message)

    def _disconnect(self, client: ProbeClient) -> None:
        self._close_spool(client)
        del self._clients[client.connection.fileno()]
        self._by_process.pop(client.process.identity, None)
        self._sources.unregister(client.connection)
        client.close()
        self._deliver(client, None)
        if client.dump_file is not None:
            os.close(client.dump_file)
            client.dump_file = None


def _decode(data: bytes) -> messages.Message | None:
    try:
        return messages.decode(data) if len(data) > 1 else None
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
        return None
