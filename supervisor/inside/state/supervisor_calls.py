"""Questions to the supervisor. Each has a socket of its own, since the answer can carry descriptors."""

from __future__ import annotations

import json
import os

from .. import channel
from ..compat.cpython import c_socket
from ..connection import receive_with_descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LONGEST_ANSWER = 16 * 1024


def ask(kind: str, **fields: object) -> tuple[Any, list[int]]:
    """Returns None for an answer if the supervisor has closed the socket, which is how it says no."""
    ours, theirs = c_socket.socketpair(c_socket.AF_UNIX, c_socket.SOCK_SEQPACKET)
    try:
        ours.settimeout(None)
        try:
            channel.send(kind, [theirs.fileno()], **fields)
        finally:
            theirs.close()
        data, descriptors = receive_with_descriptors(ours, _LONGEST_ANSWER, 3)
    finally:
        ours.close()
    for each in descriptors:
        os.set_inheritable(each, False)
    return json.loads(data) if data else None, descriptors
