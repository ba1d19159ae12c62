"""Telling the supervisor of the shared memory that multiprocessing has promised to remove."""

from __future__ import annotations

import os
import sys

from . import channel
from .disguise import is_ours, quietly, replace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PREFIXES = {"shared_memory": "", "semaphore": "sem."}


def watch(resource_tracker: Any) -> None:
    register, unregister = resource_tracker.register, resource_tracker.unregister

    def registering(name: str, rtype: str) -> None:
        quietly(_report_made, name, rtype)
        register(name, rtype)

    def unregistering(name: str, rtype: str) -> None:
        if rtype in _PREFIXES:
            channel.send("segment", name=_PREFIXES[rtype] + name.lstrip("/"), inode=None)
        unregister(name, rtype)

    replace(resource_tracker, "register", registering)
    replace(resource_tracker, "unregister", unregistering)


def _report_made(name: str, rtype: str) -> None:
    caller = sys._getframe()
    while is_ours(caller) and caller.f_back:
        caller = caller.f_back
    # Attaching to another program's segment registers it too, and that one is not ours to remove.
    if rtype == "semaphore" or (rtype == "shared_memory" and caller.f_locals.get("create")):
        name = _PREFIXES[rtype] + name.lstrip("/")
        channel.send("segment", name=name, inode=os.stat(f"/dev/shm/{name}").st_ino)
