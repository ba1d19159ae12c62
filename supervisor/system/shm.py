"""Removing a job's own segments from /dev/shm, and no others."""

import contextlib
import fcntl
import fnmatch
import os
import re
import signal
import stat
from collections.abc import Mapping, Sequence

_FOLDER = "/dev/shm"
# Seconds of tolerance: file times use a coarser clock, and we learn of a process shortly after it starts.
_SLACK = 2.0


def made_by_torch(lifetimes: Mapping[int, tuple[float, float]]) -> dict[str, int]:
    """Name -> inode of torch's segments that are named after one of these pids and date from its lifetime."""
    found = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(_FOLDER) if lifetimes else ():
            if (named := re.fullmatch(r"torch_([0-9]+)_[0-9]+_[0-9]+", name)) and int(named[1]) in lifetimes:
                began, ended = lifetimes[int(named[1])]
                with contextlib.suppress(OSError):
                    status = os.lstat(f"{_FOLDER}/{name}")
                    # Containers that share /dev/shm can share pids too, so the name alone is not enough.
                    if began - _SLACK <= status.st_ctime <= ended + _SLACK and not _is_in_use(f"{_FOLDER}/{name}"):
                        found[name] = status.st_ino
    return found


def _is_in_use(path: str) -> bool:
    """The kernel grants a write lease only on a file that nobody else has open or mapped."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        # Breaking a lease signals its holder. The default, SIGIO, would kill us; SIGURG is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except OSError:
        return True  # Also if leases are unsupported, since then we cannot tell.
    finally:
        os.close(descriptor)
    return False


def names() -> set[str]:
    with contextlib.suppress(OSError):
        return set(os.listdir(_FOLDER))
    return set()


def remove(segments: Mapping[str, int], keep: Sequence[str]) -> list[str]:
    """Unlink the segments that still have the given inode and match no `keep` pattern. Returns their names.

    Files with the sticky bit are kept: a process sets it when it has unregistered a segment and cannot tell us.
    """
    patterns = [pattern.removeprefix(_FOLDER).lstrip("/") for pattern in keep]
    removed = []
    for name, inode in segments.items():
        if "/" not in name and not any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
            with contextlib.suppress(OSError, ValueError):
                status = os.lstat(f"{_FOLDER}/{name}")
                if (status.st_ino, status.st_uid) == (inode, os.geteuid()) and not status.st_mode & stat.S_ISVTX:
                    os.unlink(f"{_FOLDER}/{name}")
                    removed.append(name)
    return removed
