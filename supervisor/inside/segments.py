"""Telling the supervisor of the shared memory that multiprocessing has promised to remove."""

from __future__ import annotations

import os

from . import channel
from .compat.cpython import processes
from .compat.cpython.frames import get_frame
from .patching import is_ours, replace, try_call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PREFIXES = {"shared_memory": "", "semaphore": "sem."}
_STICKY = 0o1000


def watch(resource_tracker: Any) -> None:
    tracker = processes.tracker_of(resource_tracker)
    send = getattr(tracker, processes.TRACKER_SEND)

    def report_then_send(command: str, name: str, rtype: str) -> None:
        if rtype in _PREFIXES and command == "REGISTER":
            try_call(_report_made, name, rtype)
        elif rtype in _PREFIXES and command == "UNREGISTER":
            try_call(_report_released, name, rtype)
        send(command, name, rtype)

    replace(tracker, processes.TRACKER_SEND, report_then_send)


def _report_made(name: str, rtype: str) -> None:
    caller = get_frame()
    while caller.f_back and (is_ours(caller) or caller.f_globals.get("__name__") == "multiprocessing.resource_tracker"):
        caller = caller.f_back
    # Attaching to another program's segment registers it too, and that one is not ours to remove.
    if rtype == "semaphore" or caller.f_locals.get("create"):
        name = _PREFIXES[rtype] + name.lstrip("/")
        channel.send("segment", name=name, inode=os.stat(f"/dev/shm/{name}").st_ino)


def _report_released(name: str, rtype: str) -> None:
    name = _PREFIXES[rtype] + name.lstrip("/")
    if not channel.send("segment", name=name, inode=None) and os.path.isfile(path := f"/dev/shm/{name}"):
        # The message was not sent, so set the sticky bit: the supervisor never removes such a file.
        # It needs no descriptor, and Linux ignores the bit on files.
        os.chmod(path, os.stat(path).st_mode | _STICKY)
