"""A process's connection to its supervisor. We send JSON objects, and it sends short lines of words."""

from __future__ import annotations

import _socket
import fcntl
import os
from _json import encode_basestring_ascii
from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

ADDRESS_VARIABLE = "RANKWARDEN_SOCKET"
#: The role's kind, where the probe is wanted. The first Python process of a unit adds `:PID`.
PROBE_VARIABLE = "RANKWARDEN_PROBE"
TEMPLATE_VARIABLE = "RANKWARDEN_TEMPLATE"
LOADER_VARIABLE = "RANKWARDEN_LOADER_START"
#: Starts a pool worker in a fresh Python.
WORKER_COMMAND = "from _rankwarden_probe.pool.worker import main; main({})"
LONGEST_MESSAGE = 128 * 1024
# Far above what a script opens. One that closes all descriptors will not soon reuse the number,
# and below 1024 so that the usual limit allows it.
_OUT_OF_THE_WAY = 900

_connection: _socket.socket | None = None
_inode = 0


def out_of_the_way(descriptor: int) -> int:
    try:
        moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _OUT_OF_THE_WAY)
    except OSError:
        return descriptor
    os.close(descriptor)
    return moved


def connect() -> bool:
    global _connection, _inode
    if descriptor() is None and (address := os.environ.get(ADDRESS_VARIABLE)):
        try:
            fresh = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        except OSError:
            return False
        connection = _socket.socket(fileno=out_of_the_way(fresh.detach()))
        connection.setblocking(False)
        if connection.connect_ex(f"\0{address}"):
            connection.close()
            return False
        _connection, _inode = connection, os.fstat(connection.fileno()).st_ino
    return _connection is not None


def descriptor() -> int | None:
    """None with no supervisor, or if the script has closed our descriptor."""
    global _connection
    if (connection := _connection) is None:
        return None
    try:
        if os.fstat(connection.fileno()).st_ino == _inode:
            return connection.fileno()
    except OSError:
        pass
    _connection = None
    connection.detach()
    return None


def close() -> None:
    global _connection
    if descriptor() is not None and _connection:
        connection, _connection = _connection, None
        connection.close()


def leave_open() -> None:
    """The supervisor takes the end of the connection for the end of the process, so it must last that long."""
    global _connection
    if connection := _connection:
        _connection = None
        connection.detach()


def send(kind: str, attached: Sequence[int] = (), **fields: object) -> None:
    """Never blocks and never raises: the job matters more than what we have to say."""
    if descriptor() is not None and (connection := _connection):
        data = _encode({"type": kind, "at": monotonic(), **fields}).encode()
        passed = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, b"".join(map(_as_c_int, attached)))] if attached else []
        try:
            connection.sendmsg([data], passed, _socket.MSG_NOSIGNAL)
        except OSError:
            return


def notice(what: str) -> None:
    send("notice", what=what)


def receive() -> list[str] | None:
    """The next order's words: none if there is no order yet, and None if there never will be."""
    try:
        return _connection.recv(1024).decode().split() or None if _connection else None
    except BlockingIOError:
        return []
    except OSError:
        return None


def _as_c_int(number: int) -> bytes:
    cell = memoryview(bytearray(4)).cast("i")
    cell[0] = number
    return cell.tobytes()


def _encode(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f'"{key}":{_encode(item)}' for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(_encode, value)) + "]"
    if isinstance(value, str):
        return encode_basestring_ascii(value.encode(errors="backslashreplace").decode())
    return "null" if value is None else str(value).lower()
