"""Unix sockets: who is at the other end, and addresses in folders whose path is long."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_CREDENTIALS = struct.Struct("iII")


class Peer(NamedTuple):
    #: 0 if it is in a PID namespace that we cannot see.
    pid: int
    uid: int


def peer_of(connection: socket.socket) -> Peer:
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return Peer(*_CREDENTIALS.unpack(raw)[:2])


@contextlib.contextmanager
def short_address(path: Path) -> Iterator[str]:
    """Socket addresses are limited to 108 bytes, so this one reaches the folder through /proc/self/fd."""
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
