"""Detects a deadlocked process: each of its threads waits, with no timeout, for another of its threads."""

import os

from . import procfs

_FUTEX_CALL = {"x86_64": b"202", "aarch64": b"98"}.get(os.uname().machine)
_WAIT, _WAIT_BITSET = 0, 9
#: Only a thread of the same process can wake a futex with this flag.
_PRIVATE = 128
_COMMAND = 127


def endless_waits(pid: int) -> dict[str, bytes] | None:
    """Each thread's context switch counts if all wait on a private futex with no timeout, and otherwise None.

    Two equal results in a row prove a deadlock.
    """
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return None
    switches = {}
    for thread in threads:
        call = procfs.read(f"/proc/{pid}/task/{thread}/syscall").split()
        if len(call) < 5 or call[0] != _FUTEX_CALL:
            return None
        operation, timeout = int(call[2], 16), int(call[4], 16)
        if timeout or not operation & _PRIVATE or operation & _COMMAND not in (_WAIT, _WAIT_BITSET):
            return None
        switches[thread] = procfs.read(f"/proc/{pid}/task/{thread}/status").partition(b"voluntary_ctxt_switches")[2]
    return switches
