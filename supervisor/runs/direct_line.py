"""Finding and reaching the user's running jobs on this host without any disk, through abstract sockets."""

import contextlib
import json
import os
import re
import socket
import zlib
from pathlib import Path
from typing import Any

from ..system.peers import peer_of
from .folder import jobs_folder

#: The fields of a JobRecord that a job gives when it is asked to describe itself.
DESCRIPTION = ("id", "name", "host", "started", "supervisor_pid", "run_dir", "cluster", "roles")
_DESCRIPTION_TIMEOUT = 3.0


def direct_address(job_id: str) -> str:
    return f"\0{_prefix()}{job_id}"


def _prefix() -> str:
    # Each state folder has a list of jobs of its own.
    return f"rankwarden-{os.geteuid()}-{zlib.crc32(os.fsencode(jobs_folder())):08x}-"


def running_ids() -> set[str]:
    """Any user can make such a name, so only `connect_directly` shows that it is ours."""
    with contextlib.suppress(OSError):
        sockets = Path("/proc/net/unix").read_text(errors="replace")
        return set(re.findall(rf" @{_prefix()}([!-~]+)$", sockets, re.MULTILINE))
    return set()


def connect_directly(connection: socket.socket, job_id: str) -> bool:
    """Raises PermissionError if another user has taken the address."""
    if connection.connect_ex(direct_address(job_id)):
        return False
    if peer_of(connection).uid != os.geteuid():
        raise PermissionError
    return True


def description_of(job_id: str) -> dict[str, Any] | None:
    """What the first line of its journal says. None if the job does not answer."""
    with contextlib.suppress(OSError, ValueError, KeyError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_DESCRIPTION_TIMEOUT)
        if connect_directly(connection, job_id):
            connection.sendall(b'{"command": "describe"}\n')
            with connection.makefile("rb") as replies:
                reply = json.loads(replies.readline())
            return {key: reply[key] for key in DESCRIPTION}
    return None
