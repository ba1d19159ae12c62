"""The Linux calls that the standard library does not wrap."""

import ctypes
import gc
import os
import resource
import signal
from collections.abc import Iterable

if not hasattr(os, "memfd_create"):
    import tempfile

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None, use_errno=True)
_prctl = _libc.prctl
_prctl.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)


def host_name() -> str:
    return os.uname().nodename


def become_subreaper() -> bool:
    """Have orphaned descendants become our children. A sandbox may refuse."""
    return bool(_prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)


def signal_on_parent_death(signum: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signum, 0, 0, 0)


def queue_signal(pid: int, signum: int) -> None:
    _libc.sigqueue(pid, int(signum), ctypes.c_void_p())


def open_pidfd(pid: int) -> int | None:
    """A pidfd for the process, or None if it has gone or the kernel or a sandbox does not allow pidfds."""
    try:
        return os.pidfd_open(pid)
    except (OSError, AttributeError):
        return None


def raise_file_limit() -> tuple[int, int]:
    """Raise the soft limit on open files to the hard limit. Returns the previous limits."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return soft, hard


def fill_standard_descriptors() -> None:
    """Open /dev/null on any of descriptors 0, 1 and 2 that is closed, so that none of our files gets that number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def signal_set(signals: Iterable[int]) -> "ctypes.Array[ctypes.c_char]":
    mask = ctypes.create_string_buffer(128)
    for signum in signals:
        _libc.sigaddset(mask, int(signum))
    return mask


def die_by(signum: int) -> None:
    """End this process by a signal. Returns only in PID 1, for which the kernel ignores the signal."""
    signal.signal(signum, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signum])
    signal.raise_signal(signum)


def release_free_memory() -> None:
    """Collect reference cycles left by earlier attempts, and return free heap to the kernel if libc can."""
    gc.collect()
    if trim := getattr(_libc, "malloc_trim", None):
        trim(0)


def scratch_file() -> int:
    """Opens an anonymous file. The fallback is for conda's Python, which is built without memfd_create."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("rankwarden")
    with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
        return os.dup(file.fileno())
