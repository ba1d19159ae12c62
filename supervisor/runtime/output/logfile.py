"""Log files, written on a background thread."""

import asyncio
import contextlib
import errno
import functools
import itertools
import os
from collections.abc import Callable
from pathlib import Path

from ...runs import time_index
from ...system.shortage import is_shortage
from .times import IndexWriter
from .writer import DISK_BACKLOG, Writer

#: Bytes that are kept in memory while the disk is full, and the seconds between tries to write them.
_MOST_WAITING, _RETRY_PAUSE = 16 * 2**20, 1.0
#: Of the writes that wait for one file, this many keep their times.
_MOST_WAITING_TIMES = 256


class Disk:
    """The writer that all logs and the journal share. It reports only its first error, and keeps writing."""

    def __init__(self, on_error: Callable[[str], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_error = on_error
        self._has_reported = False
        self.writer = Writer(on_loss=lambda lost: self.report_error(f"the disk stalled, and {lost} bytes were dropped"))
        self.writer.kept_while_stalled = DISK_BACKLOG
        self.open_indexes: set[IndexWriter] = set()
        #: The files with bytes that wait for room or for a descriptor. Only the writer's thread changes these two.
        self._waiting: dict[Path, LogFile] = {}
        self._waiting_size = 0
        self._retry_timer: asyncio.TimerHandle | None = None

    def waiting_at(self, path: Path) -> "LogFile | None":
        """On the writer's thread."""
        return self._waiting.get(path)

    def keep_for_later(self, file: "LogFile", path: Path, size: int) -> bool:
        """On the writer's thread. Returns whether that many more bytes may wait."""
        if self._waiting_size + size > _MOST_WAITING:
            return False
        if not self._waiting:
            self._loop.call_soon_threadsafe(self._retry_soon)
        self._waiting[path] = file
        self._waiting_size += size
        return True

    def retry(self) -> None:
        """Try again to write what has been kept for later."""
        self._retry_timer = None
        self.writer.put(self._retry)

    def _retry_soon(self) -> None:
        self._retry_timer = self._retry_timer or self._loop.call_later(_RETRY_PAUSE, self.retry)

    def _retry(self, _: bytes) -> None:
        files, self._waiting, self._waiting_size = self._waiting, {}, 0
        for file in files.values():
            file.write_what_waits()

    def report_error(self, reason: str) -> None:
        if not self._has_reported:
            self._has_reported = True
            self._loop.call_soon_threadsafe(self._on_error, reason)


class LogFile:
    """A file that is created at its first write. With a `max_size`, older output moves to `.1`, `.2` and so on.

    With `watched`, an error is reported if the file is deleted while it is open. With `timed`, each file has an index
    of times beside it.
    """

    def __init__(
        self,
        disk: Disk,
        path: Path,
        max_size: int | None = None,
        backups: int = 0,
        mode: int = 0o600,
        watched: bool = False,
        timed: bool = False,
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
        self._index = IndexWriter(time_index.index_of(str(path)), max_size or 0, disk.open_indexes) if timed else None
        #: What could not be written yet, with its times, and whether something after that was lost.
        self._waiting: list[tuple[int, bytearray]] = []
        self._has_gap = False
        self._is_used = self._is_finished = False

    def offer(self, data: bytes) -> None:
        if data:
            self._is_used = True
            self._disk.writer.offer(functools.partial(self._write, time_index.now()), data)

    def put(self, data: bytes = b"") -> None:
        """Write what must not be dropped. With no data, just make the file."""
        self._is_used = True
        self._disk.writer.put(functools.partial(self._write, time_index.now()), data)

    def put_soon(self, data: bytes) -> None:
        """As `put`, for many small writes to a file with no index."""
        self._is_used = True
        self._disk.writer.put_soon(self._write_untimed, data)

    def close(self) -> None:
        if self._is_used:
            self._disk.writer.put(self._finish)

    def write_what_waits(self) -> None:
        """On the writer's thread."""
        writes, has_gap, self._waiting, self._has_gap = self._waiting, self._has_gap, [], False
        for time, data in writes:
            self._write(time, data)
        if has_gap:
            self._note_gap()
        if self._is_finished:
            self._close()

    def _finish(self, _: bytes) -> None:
        self._is_finished = True
        self._close()

    def _write_untimed(self, data: bytes) -> None:
        self._write(0, data)

    def _write(self, time: int, data: bytes | bytearray) -> None:
        # It may be that of an earlier process with the same log, whose bytes have to come first.
        if waiting := self._disk.waiting_at(self._path):
            waiting._keep(time, data)
            return
        rest = bytearray(data)
        try:
            descriptor = self._open()
            if self._may_end_mid_line:
                self._append(descriptor, bytearray(b"\n"), 1, time)
            self._may_end_mid_line = False
            while self._max_size is not None and len(rest) > (room := max(0, self._max_size - self._size)):
                # Rotate between lines, unless one line is longer than a whole file.
                self._append(descriptor, rest, rest.rfind(b"\n", 0, room) + 1 or (0 if self._size else room), time)
                self._rotate()
                descriptor = self._open()
            self._append(descriptor, rest, len(rest), time)
        except OSError as error:
            self._disk.report_error(f"{self._path}: {error.strerror}")
            if error.errno in (errno.ENOSPC, errno.EDQUOT) or is_shortage(error):
                self._keep(time, rest)
            else:
                self._note_gap()

    def _keep(self, time: int, data: bytes | bytearray) -> None:
        if self._has_gap or not self._disk.keep_for_later(self, self._path, len(data)):
            self._note_gap()
        elif len(self._waiting) <= (_MOST_WAITING_TIMES if self._index else 0):
            self._waiting.append((time, bytearray(data)))
        else:
            _, last = self._waiting[-1]
            last += data
            self._waiting[-1] = -abs(time), last

    def _note_gap(self) -> None:
        """Some bytes are lost, so the next ones begin on a new line."""
        if not self._waiting:
            self._may_end_mid_line = self._size > 0
        else:
            self._has_gap = True

    def _open(self) -> int:
        if self._descriptor is not None and self._watched and os.fstat(self._descriptor).st_nlink == 0:
            self._disk.report_error(f"{self._path} was deleted, perhaps by the job itself")
            self._watched = False
        if self._descriptor is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, self._mode)
            self._size = os.fstat(self._descriptor).st_size
        return self._descriptor

    def _append(self, descriptor: int, data: bytearray, length: int, time: int) -> None:
        """Takes the bytes from `data` as they are written, so that after an error it holds the rest."""
        if self._index and length:
            self._index.note(self._size, self._size + length, time)
        while length:
            with memoryview(data) as view, view[:length] as part:
                written = os.write(descriptor, part)
            self._size += written
            length -= written
            del data[:written]

    def _rotate(self) -> None:
        self._close()
        names = [f"{self._path}", *(f"{self._path}.{age}" for age in range(1, self._backups + 1))]
        # An index moves just before its log, so that no log ever stands beside another one's index.
        files = [(time_index.index_of(name), name) for name in names]
        for oldest in files[-1]:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(oldest)
        for newer, older in reversed(list(itertools.pairwise(files))):
            for source, target in zip(newer, older, strict=True):
                with contextlib.suppress(FileNotFoundError):
                    os.rename(source, target)

    def _close(self) -> None:
        if self._index:
            self._index.close()
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)
