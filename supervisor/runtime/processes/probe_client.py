"""The supervisor's end of one Python process's connection."""

import asyncio
import collections
import os
import select
import socket
import time

from ...core.records.probe_messages import Counts, Fact, Nested
from ...inside.channel import LONGEST_MESSAGE
from ...inside.connection import descriptors_in
from ...system import descendants
from ...system.procfs import ProcessInfo
from ...system.shortage import RETRY_LIMIT, is_shortage
from .children import Tree
from .spool import Spool

_LONGEST_DUMP = 256 * 1024
_ROOM_FOR_TWO_DESCRIPTORS = socket.CMSG_LEN(2 * 4)


class ProbeClient:
    """One connected Python process. Its pid comes from the kernel, not from the process."""

    def __init__(self, connection: socket.socket, process: ProcessInfo, tree: Tree) -> None:
        self.connection = connection
        self.process = process
        self.pid = process.pid
        self.tree = tree
        self.connected = True
        self.is_program = False
        self.answers = False
        self.worker: int | None = None
        self.inner_rank: int | None = None
        #: Set under a torchrun that runs inside the unit.
        self.nested: Nested | None = None
        self.counts = Counts()
        self.facts: set[Fact] = set()
        #: The descriptors that came with the current message. Those left in the list are closed afterwards.
        self.attached: list[int] = []
        self.dump_file: int | None = None
        self._dump_read = 0
        self.spool: Spool | None = None
        #: It is not read for a moment, because no descriptor is free for its next packet.
        self.is_paused = False
        self._waits_until: float | None = None
        self._unsent: collections.deque[bytes] = collections.deque()

    def peek(self) -> tuple[bytes, list[int], bool]:
        """The next packet, its descriptors, and whether they all fitted. It stays in the socket until `drop_packet`."""
        data, attached, flags, _ = self.connection.recvmsg(
            LONGEST_MESSAGE, _ROOM_FOR_TWO_DESCRIPTORS, socket.MSG_PEEK | socket.MSG_CMSG_CLOEXEC
        )
        return data, descriptors_in(attached), not flags & socket.MSG_CTRUNC

    def drop_packet(self) -> None:
        self._waits_until = None
        try:
            self.connection.recv(1)
        except ConnectionResetError:
            # The process has just died with an order unread. That is reported once, ahead of its packets.
            self.connection.recv(1)

    @property
    def is_held_back(self) -> bool:
        """Whether a request of its is waiting until we have a descriptor free."""
        return self._waits_until is not None

    def may_wait(self) -> bool:
        """Whether its next packet is worth keeping for a later try."""
        self._waits_until = self._waits_until or time.monotonic() + RETRY_LIMIT
        hang_up = select.poll()
        hang_up.register(self.connection, 0)
        return time.monotonic() < self._waits_until and not hang_up.poll(0)

    def order(self, *words: object) -> None:
        """A process that is paused or holds the GIL reads nothing, so orders that do not fit wait here."""
        order = " ".join(map(str, words)).encode()
        if self.connected and not (self._unsent and self._unsent[-1] == order):
            self._unsent.append(order)
            if len(self._unsent) == 1 and not self._send_orders():
                asyncio.get_running_loop().add_writer(self.connection.fileno(), self._on_writable)

    def close(self) -> None:
        if self._unsent:
            asyncio.get_running_loop().remove_writer(self.connection.fileno())
        self.connection.close()
        self.connected = False

    def _send_orders(self) -> bool:
        while self._unsent:
            try:
                self.connection.send(self._unsent[0], socket.MSG_NOSIGNAL)
            except OSError as error:
                if is_shortage(error):
                    return False
            self._unsent.popleft()
        return True

    def _on_writable(self) -> None:
        if self._send_orders():
            asyncio.get_running_loop().remove_writer(self.connection.fileno())

    def signal(self, signum: int) -> None:
        descendants.send(self.process, signum)

    def read_dump(self) -> str:
        """What faulthandler has written since the last call."""
        text = b"" if self.dump_file is None else os.pread(self.dump_file, _LONGEST_DUMP, self._dump_read)
        self._dump_read += len(text)
        return text.decode(errors="replace")
