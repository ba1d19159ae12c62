"""One connection to the supervisor, which takes any number of messages without waiting for it.

Once the socket is a quarter full, messages are appended to a spool: a file in memory that the
supervisor holds too, and can read even after our death. The rest of the socket is kept for
descriptors and for the byte that tells of a SIGTERM. Nothing here waits for a lock, because signal
handlers and destructors send too.
"""

from __future__ import annotations

import fcntl
import os
from select import POLLOUT, poll

from .compat.cpython import c_socket
from .compat.cpython.threads import allocate_lock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

#: The kernel passes at most 253 descriptors in one message.
DESCRIPTORS_PER_MESSAGE = 200
#: The packet that comes with a spool's descriptor, and the one that says that there is more in it.
NEW_SPOOL, SPOOLED = b"spool", b"\0"
# Far above the numbers that a script uses, so one that closes all descriptors will not soon reuse ours.
# Below 1024, so that the usual limit allows it.
_HIGH_NUMBER = 900


def move_to_high_number(descriptor: int) -> int:
    try:
        moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _HIGH_NUMBER)
    except OSError:
        return descriptor
    os.close(descriptor)
    return moved


class Descriptor:
    """A descriptor of the probe's. The script may close it, and reuse its number."""

    def __init__(self, number: int) -> None:
        self.number = move_to_high_number(number)
        status = os.fstat(self.number)
        self._identity = status.st_dev, status.st_ino

    def status(self) -> os.stat_result | None:
        """None if the script has closed it."""
        try:
            status = os.fstat(self.number)
        except OSError:
            return None
        return status if (status.st_dev, status.st_ino) == self._identity else None

    def close(self) -> None:
        if self.status():
            os.close(self.number)


class _Socket(c_socket.socket):
    def __del__(self) -> None:
        """Do not close: the number may be the script's by now, and destructors still send at exit."""


class Connection:
    """Its methods raise BlockingIOError when a later try may succeed."""

    def __init__(self, address: str) -> None:
        self.descriptor = Descriptor(c_socket.socket(c_socket.AF_UNIX, c_socket.SOCK_SEQPACKET).detach())
        self._spool: Descriptor | None = None
        self._making_spool = allocate_lock()
        try:
            self.socket = _Socket(fileno=self.descriptor.number)
            self.socket.setblocking(False)
            self.socket.connect(f"\0{address}")
        except BaseException:
            self.close()
            raise

    def send(self, message: bytes, attached: Sequence[int] = ()) -> None:
        if attached or self._has_room() or not self._add_to_spool(message):
            # The supervisor reads this much of the spool first, which keeps the order.
            if spool := self._spool and self._spool.status():
                message = b'%s,"spooled":%d}' % (message[:-1], spool.st_size)
            self._send_packet(message, attached)

    def close(self) -> None:
        self.descriptor.close()
        if self._spool:
            self._spool.close()

    def _has_room(self) -> bool:
        """Also true when the supervisor has gone, so that the send fails."""
        sources = poll()
        sources.register(self.descriptor.number, POLLOUT)
        return bool(sources.poll(0))

    def _add_to_spool(self, message: bytes) -> bool:
        # The first newline ends any line that an earlier write left incomplete.
        line = b"\n%s\n" % message
        try:
            spool = self._spool if self._spool and self._spool.status() else self._make_spool()
            if spool is None or os.write(spool.number, line) < len(line):
                return False
            # With no room, the supervisor has packets yet to read, and looks in the spool after them.
            if self._has_room():
                self._send_packet(SPOOLED)
        except OSError:
            return False
        return True

    def _make_spool(self) -> Descriptor | None:
        if not hasattr(os, "memfd_create") or not self._making_spool.acquire(blocking=False):
            return None
        try:
            if self._spool and self._spool.status():
                return self._spool
            spool = Descriptor(os.memfd_create("rankwarden"))
            try:
                fcntl.fcntl(spool.number, fcntl.F_SETFL, os.O_APPEND)
                self._send_packet(NEW_SPOOL, [spool.number])
            except BaseException:
                spool.close()
                raise
            self._spool = spool
            return spool
        finally:
            self._making_spool.release()

    def _send_packet(self, data: bytes, attached: Sequence[int] = ()) -> None:
        passed = [(c_socket.SOL_SOCKET, c_socket.SCM_RIGHTS, b"".join(map(_as_c_int, attached)))] if attached else []
        try:
            self.socket.sendmsg([data], passed, c_socket.MSG_NOSIGNAL)
        except BlockingIOError:
            # Python writes a byte here for each signal that has a handler, and those can fill it.
            size = self.socket.getsockopt(c_socket.SOL_SOCKET, c_socket.SO_SNDBUF)
            self.socket.setsockopt(c_socket.SOL_SOCKET, c_socket.SO_SNDBUF, size)  # The kernel doubles it.
            self.socket.sendmsg([data], passed, c_socket.MSG_NOSIGNAL)


def receive_with_descriptors(socket: c_socket.socket, size: int, most_descriptors: int) -> tuple[bytes, list[int]]:
    """One packet of up to `size` bytes, and the descriptors that came with it."""
    data, attached, _, _ = socket.recvmsg(size, c_socket.CMSG_SPACE(4 * most_descriptors))
    return data, descriptors_in(attached)


def descriptors_in(attached: Sequence[tuple[int, int, bytes]]) -> list[int]:
    """`attached` is the ancillary data from `recvmsg`."""
    return [each for _, _, numbers in attached for each in memoryview(numbers).cast("i")]


def _as_c_int(number: int) -> bytes:
    cell = memoryview(bytearray(4)).cast("i")
    cell[0] = number
    return cell.tobytes()
