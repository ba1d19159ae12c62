"""A process's connection to its supervisor."""

from __future__ import annotations

import os
import socket

ADDRESS_VARIABLE = "RANKWARDEN_SOCKET"


def announce_ready() -> None:
    if address := os.environ.get(ADDRESS_VARIABLE):
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
                connection.settimeout(30)
                connection.connect(f"\0{address}")
                connection.send(b'{"type": "ready"}', socket.MSG_NOSIGNAL)
                # The answer means that it is noted, even if we exit now.
                connection.recv(1024)
        except OSError:
            pass
