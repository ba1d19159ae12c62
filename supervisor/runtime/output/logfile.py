"""Log files, written on a background thread."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import Callable
from pathlib import Path

from .writer import Writer


class Disk:
    """The writer that all logs and the journal share. It reports only its first error, and keeps writing."""

    def __init__(self, on_error: Callable[[str], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_error = on_error
        self._has_reported = False
        self.writer = Writer(on_loss=lambda lost: self.report_error(f"the disk stalled, and {lost} bytes were dropped"))

    def report_error(self, reason: str) -> None:
        if not self._has_reported:
            self._has_reported = True
            self._loop.call_soon_threadsafe(self._on_error, reason)


class LogFile:
    """A file that is created at its first write. With a `max_size`, older output moves to `.1`, `.2` and so on.

    With `watched`, an error is reported if the file is deleted while it is open.
    """

    def __init__(
        self,
        disk: Disk,
        path: Path,
        max_size: int | None = None,
        backups: int = 0,
        mode: int = 0o600,
        watched: bool = False,
    ) -> None:
        self._disk = disk
        self._path = path
        self._max_size = max_size
        self._backups = backups
        self._mode = mode
        self._descriptor: int | None = None
        self._size = 0
        self._may_end_mid_line = False
        self._watched = watched

    def offer(self, data: bytes) -> None:
        if data:
            self._disk.writer.offer(self._write, data)

    def put(self, data: bytes = b"") -> None:
        """Write what must not be dropped. With no data, just make the file."""
        self._disk.writer.put(self._write, data)

    def close(self) -> None:
        self._disk.writer.put(lambda _: self._close())

    def _write(self, data: bytes) -> None:
        try:
            descriptor = self._open()
            if self._may_end_mid_line:
                self._append(descriptor, b"\n")
            self._may_end_mid_line = False
            while self._max_size is not None and len(data) > (room := max(0, self._max_size - self._size)):
                # Rotate between lines, unless one line is longer than a whole file.
                cut = data.rfind(b"\n", 0, room) + 1 or (0 if self._size else room)
                self._append(descriptor, data[:cut])
                data = data[cut:]
                self._rotate()
                descriptor = self._open()
            self._append(descriptor, data)
        except OSError as error:
            self._may_end_mid_line = self._size > 0
            self._disk.report_error(f"{self._path}: {error.strerror}")

    def _open(self) -> int:
        if self._descriptor is not None and self._watched and os.fstat(self._descriptor).st_nlink == 0:
            self._disk.report_error(f"{self._path} was deleted, perhaps by the job itself")
            self._watched = False
        if self._descriptor is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, self._mode)
            self._size = os.fstat(self._descriptor).st_size
        return self._descriptor

    def _append(self, descriptor: int, data: bytes) -> None:
        while data:
            written = os.write(descriptor, data)
            self._size += written
            data = data[written:]

    def _rotate(self) -> None:
        self._close()
        names = [f"{self._path}", *(f"{self._path}.{age}" for age in range(1, self._backups + 1))]
        with contextlib.suppress(FileNotFoundError):
            os.unlink(names[-1])
        for newer, older in reversed(list(itertools.pairwise(names))):
            with contextlib.suppress(FileNotFoundError):
                os.rename(newer, older)

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)
