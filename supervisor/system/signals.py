"""Signals as queued events: they stay blocked, and are read from a descriptor."""

import ctypes
import os
import signal
import struct
from collections.abc import Collection
from typing import NamedTuple

from .linux import signal_set

_SI_KERNEL, _SI_QUEUE = 0x80, -1
_RECORD = struct.Struct("=I4xiI112x")


class Received(NamedTuple):
    signum: int
    #: Sent by the kernel, as for Ctrl-C, and not by another process.
    from_terminal: bool
    #: Sent by `descendants.pass_on`.
    is_passed_on: bool = False
    #: Its pid, or 0.
    sender: int = 0


class SignalQueue:
    """Readable whenever one of the signals is pending. Create it before any thread starts. It works after a fork."""

    def __init__(self, signals: Collection[int]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        libc = ctypes.CDLL(None, use_errno=True)
        for signum in signals:
            # Children would inherit an ignored signal, such as SIGINT after a shell's `&`.
            signal.signal(signum, signal.SIG_DFL)
        self._descriptor: int = libc.signalfd(-1, signal_set(signals), os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), f"signalfd: {os.strerror(ctypes.get_errno())}")

    def fileno(self) -> int:
        return self._descriptor

    def take(self) -> list[Received]:
        try:
            records = os.read(self._descriptor, 64 * _RECORD.size)
        except BlockingIOError:
            return []
        return [
            Received(signum, code == _SI_KERNEL, code == _SI_QUEUE, sender)
            for signum, code, sender in _RECORD.iter_unpack(records)
        ]
