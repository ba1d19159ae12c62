"""Writes the index of times beside a log, on the disk's thread. `runs/time_index.py` describes the file."""

import contextlib
import os
import resource

from ...runs.time_index import ENTRY, SECOND

#: Every write gets an entry while the index is within this size plus that share of its log.
_FREE_SIZE, _SHARE = 256 * 1024, 1 / 8
#: Beyond that, writes within this time share an entry.
_COARSE_STEP = SECOND
#: The entry of a write this large also covers that much more, for large writes within that time. In a flood, a system
#: call for each would cost a fifth of the speed.
_FLOOD_WRITE, _FLOOD_ROOM, _FLOOD_STEP = 16 * 1024, 4 * 2**20, SECOND // 100
_SHARE_OF_DESCRIPTORS = 1 / 16


class IndexWriter:
    """It never raises. The bytes whose entry could not be written have no time.

    `kept_open` is shared by all indexes. Opening a file for each entry is slow on a network file system, but the job
    needs descriptors more.
    """

    def __init__(self, path: str, max_log_size: int, kept_open: set["IndexWriter"]) -> None:
        self._path = path
        self._max_size = max_log_size + _FREE_SIZE
        self._kept_open = kept_open
        self._descriptor: int | None = None
        #: The number of entries, or None if the file has to be asked.
        self._count: int | None = None
        self._last_start = self._last_end = self._last_time = 0

    def note(self, start: int, end: int, time: int) -> None:
        """The log is about to get the bytes between those offsets."""
        is_covered = start and self._count and end <= self._last_end
        if is_covered and end - start >= _FLOOD_WRITE and 0 < time < self._last_time + _FLOOD_STEP:
            return
        try:
            self._write(self._open(start), start, end, time)
        except OSError:
            self._count = None
        if self._count and self._count > 1 and (self in self._kept_open or self._has_spare_descriptor()):
            self._kept_open.add(self)
        else:
            self.close()

    def close(self) -> None:
        self._kept_open.discard(self)
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def _has_spare_descriptor(self) -> bool:
        return len(self._kept_open) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] * _SHARE_OF_DESCRIPTORS

    def _open(self, start: int) -> int:
        if start == 0:
            self.close()
            self._count = self._last_end = 0
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_TRUNC * (start == 0), 0o600)
        if self._count is None:
            # A torn entry at the end is not counted, and so is overwritten.
            count = os.fstat(self._descriptor).st_size // ENTRY.size
            last = os.pread(self._descriptor, ENTRY.size, (count - 1) * ENTRY.size) if count else b""
            self._last_end, self._last_time = ENTRY.unpack(last.ljust(ENTRY.size, b"\0"))
            self._count = count
        return self._descriptor

    def _write(self, descriptor: int, start: int, end: int, time: int) -> None:
        count = self._count or 0
        # The clock may have been set back.
        latest = max(abs(time), abs(self._last_time))
        time, before = latest if time > 0 else -latest, b""
        is_large = count * ENTRY.size > _FREE_SIZE + start * _SHARE
        if end - start >= _FLOOD_WRITE and count * ENTRY.size < self._max_size:
            end += _FLOOD_ROOM
        if start <= self._last_end and is_large and 0 < time < self._last_time + _COARSE_STEP:
            count, time, start = count - 1, self._last_time, self._last_start
        elif start < self._last_end:
            # The last entry covers more than the log got.
            count, before = count - 1, ENTRY.pack(start, self._last_time) * (start != self._last_start)
        elif count * ENTRY.size >= self._max_size:
            return
        elif start > self._last_end:
            before = ENTRY.pack(start, -latest)
        data = before + ENTRY.pack(end, time)
        is_whole = os.pwrite(descriptor, data, count * ENTRY.size) == len(data)
        self._count = count + len(data) // ENTRY.size if is_whole else None
        self._last_start, self._last_end, self._last_time = start, end, time
