"""Turning a fork of the template into the process that the supervisor would have started."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import resource
import signal
import struct
import sys
import time
from collections.abc import Sequence

from ..compat.cpython import c_socket
from ..compat.cpython.signals import set_handler
from ..connection import receive_with_descriptors
from ..patching import try_call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PR_SET_PDEATHSIG, _PR_SET_MM, _PR_SET_MM_MAP = 1, 35, 14
_RLIMIT_LOCKS = 10
#: As many as the supervisor has forked ahead in one request.
_MOST_DESCRIPTORS = 16
#: Together less than the supervisor waits for a fork.
_FORK_TRIES, _FORK_PAUSE = 200, 0.1
_libc = ctypes.CDLL(None)
_libc.prctl.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)
_libc.sbrk.restype = ctypes.c_size_t


def receive(connection: c_socket.socket) -> list[int]:
    """The descriptors of the next message. Empty once the supervisor has closed the connection."""
    try:
        return receive_with_descriptors(connection, 32, _MOST_DESCRIPTORS)[1]
    except ConnectionError:
        return []


def fork() -> int:
    """Tries again while the machine is short of processes or memory."""
    for _ in range(_FORK_TRIES):
        try:
            return os.fork()
        except OSError:
            time.sleep(_FORK_PAUSE)
    return os.fork()


def fork_orphans(descriptors: list[int], supervisor: int) -> int:
    """Fork once for each descriptor, and exit. Each fork returns its own, once the supervisor has adopted it."""
    first_fork = os.getpid()
    while fork():
        os.close(descriptors.pop(0))
        if not descriptors:
            os._exit(0)
    for other in descriptors[1:]:
        os.close(other)
    os.setsid()
    while os.getppid() == first_fork:
        time.sleep(0.0003)
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != supervisor:
        os._exit(1)
    return descriptors[0]


def apply_request(request: dict[str, Any], descriptors: Sequence[int], supervisor_socket: c_socket.socket) -> None:
    """Set up descriptors, limits and environment, then wait for the supervisor's permission to run the script."""
    lifeline, stdout, stderr, *extra = descriptors
    # As `system/spawn.py` does for a cold process.
    with contextlib.suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(_RLIMIT_LOCKS, (request["tag"], resource.getrlimit(_RLIMIT_LOCKS)[1]))
    if request["cpus"]:
        os.sched_setaffinity(0, request["cpus"])
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    for name, value in request["env"].items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    try_call(set_process_title, request["argv"])
    try:
        supervisor_socket.send(b"%d" % os.getpid())
        is_released = supervisor_socket.recv(1)
    except ConnectionError:
        is_released = b""
    if not is_released:
        os._exit(0)
    supervisor_socket.close()
    for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, lifeline, *extra}:
        with contextlib.suppress(OSError):
            os.close(descriptor)


def set_up_signals(shielded: bool, stop_signal: int | None) -> None:
    if stop_signal and signal.getsignal(stop_signal) == signal.SIG_IGN:
        signal.signal(stop_signal, signal.SIG_DFL)
    if shielded:
        set_handler(signal.SIGTERM, int(signal.SIG_IGN))
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTERM] * shielded)


def reset_stdout_buffering() -> None:
    """Python chose the buffering by the template's stdout."""
    stdout: Any = sys.stdout
    if stdout and not stdout.write_through:
        stdout.reconfigure(line_buffering=stdout.isatty())


def set_process_title(argv: Sequence[str]) -> None:
    """Set what `ps` and /proc show as our command line and environment."""
    arguments = b"".join(os.fsencode(argument) + b"\0" for argument in argv)
    environment = b"".join(b"%s=%s\0" % pair for pair in os.environb.items())
    with open("/proc/self/stat", "rb") as stat:
        field = [b""] * 3 + stat.read().rpartition(b") ")[2].split()
    code, stack, data, heap, shown = field[26:28], field[28], field[45:47], field[47], field[48:50]
    title = ctypes.create_string_buffer(arguments + environment)
    # The kernel reads it until the process has exited, so Python must not free it while finalizing.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(title))
    start, middle = ctypes.addressof(title), ctypes.addressof(title) + len(arguments)
    layout = ctypes.create_string_buffer(104)
    places = [
        *map(int, [*code, *data, heap]),
        _libc.sbrk(0),
        int(stack),
        start,
        middle,
        middle,
        middle + len(environment),
    ]
    struct.pack_into("12Q2I", layout, 0, *places, 0, 0, 0xFFFFFFFF)
    if _libc.prctl(_PR_SET_MM, _PR_SET_MM_MAP, ctypes.addressof(layout), len(layout), 0):
        # Some kernels refuse to move them. Overwrite the old arguments, as far as the space allows.
        room = int(shown[1]) - int(shown[0])
        ctypes.memmove(int(shown[0]), arguments[: room - 1].ljust(room, b"\0"), room)
