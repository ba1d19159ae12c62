"""The messages that a process wrote while its socket was full; see `inside/connection.py`."""

import contextlib
import mmap
import os
from collections.abc import Iterator

_CHUNK = 2**20


class Spool:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._read = 0
        self._freed = 0

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def lines(self, until: int) -> Iterator[bytes]:
        """The whole lines before that offset that have not been returned yet."""
        while self._read < until:
            chunk = os.pread(self._descriptor, min(_CHUNK, until - self._read), self._read)
            if not (end := chunk.rfind(b"\n") + 1):
                break
            self._read += end
            yield from filter(None, chunk[:end].split(b"\n"))
        self._free()

    def close(self) -> None:
        os.close(self._descriptor)

    def _free(self) -> None:
        """The file only grows, so the memory of what has been read is released."""
        if length := (self._read - self._freed) // _CHUNK * _CHUNK:
            with (
                contextlib.suppress(OSError, ValueError),
                mmap.mmap(self._descriptor, length, offset=self._freed) as pages,
            ):
                pages.madvise(mmap.MADV_REMOVE)
            self._freed += length
