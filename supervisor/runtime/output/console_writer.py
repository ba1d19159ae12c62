"""Writes to the supervisor's own stdout or stderr."""

import asyncio
import contextlib
import fcntl
import os
import select
import stat
import termios
from collections.abc import Callable

from .writer import DISK_BACKLOG, Writer

_PAGE = 4096


class ConsoleWriter:
    """The descriptor is shared with the user's shell, so it is left in blocking mode."""

    def __init__(self, descriptor: int, on_loss: Callable[[int], None], on_close: Callable[[OSError], None]) -> None:
        self.descriptor = descriptor
        mode = os.fstat(descriptor).st_mode
        self.is_file = stat.S_ISREG(mode)
        self._is_pipe = stat.S_ISFIFO(mode)
        self._reader_may_be_slow = not self.is_file and not (stat.S_ISCHR(mode) and not os.isatty(descriptor))
        self._loop = asyncio.get_running_loop()
        self._on_close = on_close
        self._failed = False
        self._sent = 0
        self.writer = Writer(on_loss, reader_progress=lambda: (self._sent, self._unread()))
        self.writer.kept_while_stalled = DISK_BACKLOG * self.is_file

    def offer(self, data: bytes) -> None:
        self.writer.offer(self._write, data)

    def put(self, data: bytes) -> None:
        self.writer.put(self._write, data)

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                sent = os.write(self.descriptor, rest[: self._write_size(len(rest))])
            except BlockingIOError:
                select.select([], [self.descriptor], [])
                continue
            except OSError as error:
                # Later writes are still tried, since a full disk may be cleared.
                if not self._failed:
                    self._failed = True
                    self._loop.call_soon_threadsafe(self._on_close, error)
                return
            self._sent += sent
            rest = rest[sent:]

    def _write_size(self, available: int) -> int:
        """Limits a write to what will soon be read. In one long write, a slow reader would look stalled."""
        if not self._reader_may_be_slow or available <= _PAGE:
            return available
        room = fcntl.fcntl(self.descriptor, fcntl.F_GETPIPE_SZ) - self._unread() if self._is_pipe else 0
        return max(room, _PAGE)

    def _unread(self) -> int:
        if self._is_pipe:
            with contextlib.suppress(OSError):
                return memoryview(fcntl.ioctl(self.descriptor, termios.FIONREAD, bytes(4))).cast("i")[0]
        return 0
