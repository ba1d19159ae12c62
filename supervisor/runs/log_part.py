"""One file of a rotated log, whatever its name is by now.

A file's age is the number at the end of its name; the newest file has age 0. A rotation renames the files one at a
time, oldest first, so an age only goes up, and one name is missing meanwhile.
"""

import contextlib
import os
import resource

from .time_index import TimeIndex, index_of

MAX_BACKUPS = 1000
_SPARE_DESCRIPTORS, _MOST_OPEN = 32, 8192
_FINGERPRINT = 256
_FOR_EVER = 2**63


def status_of(log: str, age: int) -> os.stat_result | None:
    try:
        return os.stat(_name(log, age))
    except (FileNotFoundError, NotADirectoryError):
        return None


def _name(log: str, age: int) -> str:
    return f"{log}.{age}" if age else log


class OpenParts:
    """Keeps the open files within the process's limit, by closing the one that was used longest ago."""

    def __init__(self) -> None:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        # Each may have its index open too.
        self._most = max(2, min((limit - _SPARE_DESCRIPTORS) // 2, _MOST_OPEN))
        self._parts: dict[LogPart, None] = {}

    def use(self, part: "LogPart") -> None:
        self._parts.pop(part, None)
        self._parts[part] = None
        if len(self._parts) > self._most:
            next(iter(self._parts)).close()

    def forget(self, part: "LogPart") -> None:
        self._parts.pop(part, None)

    def close(self) -> None:
        for part in list(self._parts):
            part.close()


class LogPart:
    """While it is open, it can be read after its deletion, and its inode cannot be reused.

    Once closed, it is opened again when needed, and known by its inode and by its last bytes.
    """

    def __init__(self, log: str, age: int, open_parts: OpenParts) -> None:
        self._log, self._age, self._open_parts = log, age, open_parts
        self._descriptor: int | None = os.open(_name(log, age), os.O_RDONLY)
        self._status = os.fstat(self._descriptor)
        self._last_bytes = b""
        self._is_gone = False
        self._index_descriptor: int | None = None
        self._index = TimeIndex(self._open_index, self.size)
        #: The bytes that the index was found not to cover, and when the file had last changed then.
        self._without_times, self._changed = range(0), 0
        open_parts.use(self)

    def read(self, offset: int, size: int) -> bytes:
        descriptor = self._open()
        return b"" if descriptor is None else os.pread(descriptor, size, offset)

    def size(self) -> int:
        return self._present_status().st_size

    def age(self) -> int | None:
        """None if it is no longer part of the log."""
        if self._open() is not None and self._present_status().st_nlink:
            for age in range(self._age, MAX_BACKUPS + 1):
                if self.is_at(age):
                    self._age = age
                    return age
        return None

    def is_at(self, age: int) -> bool:
        status = status_of(self._log, age)
        return bool(status and os.path.samestat(status, self._status))

    def ends_the_log_at(self, offset: int) -> bool:
        """Opens nothing."""
        status = status_of(self._log, 0)
        if not status or status.st_size != offset or not os.path.samestat(status, self._status):
            return False
        return self._descriptor is not None or status.st_mtime_ns == self._status.st_mtime_ns

    def time_at(self, offset: int) -> tuple[int, int]:
        """The offset up to which the bytes have the same time as this one, and that time."""
        if offset not in self._without_times:
            if entry := self._index.at(offset):
                return entry
            status = self._present_status()
            self._without_times = range(min(self._index.offset_of(_FOR_EVER), offset), max(status.st_size, offset + 1))
            self._changed = max(1, status.st_mtime_ns // 1000)
        return self._without_times.stop, -self._changed

    def offset_of(self, moment: int) -> int:
        return self._index.offset_of(moment)

    def close(self) -> None:
        self._open_parts.forget(self)
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                self._status = os.fstat(self._descriptor)
                self._last_bytes = self._fingerprint(self._descriptor)
            os.close(self._descriptor)
        if self._index_descriptor is not None:
            os.close(self._index_descriptor)
        self._descriptor = self._index_descriptor = None

    def _present_status(self) -> os.stat_result:
        descriptor = self._open()
        return self._status if descriptor is None else os.fstat(descriptor)

    def _fingerprint(self, descriptor: int) -> bytes:
        length = min(self._status.st_size, _FINGERPRINT)
        return os.pread(descriptor, length, self._status.st_size - length)

    def _open(self) -> int | None:
        """None if it was deleted while it was closed."""
        if self._descriptor is None and not self._is_gone:
            self._descriptor = self._open_again()
            self._is_gone = self._descriptor is None
        if self._descriptor is not None:
            self._open_parts.use(self)
        return self._descriptor

    def _open_again(self) -> int | None:
        for age in range(self._age, MAX_BACKUPS + 1):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                descriptor = os.open(_name(self._log, age), os.O_RDONLY)
                is_same = os.path.samestat(os.fstat(descriptor), self._status)
                if is_same and self._fingerprint(descriptor) == self._last_bytes:
                    self._age = age
                    return descriptor
                os.close(descriptor)
        return None

    def _open_index(self) -> int | None:
        while self._index_descriptor is None and (age := self.age()) is not None:
            descriptor = self._open_index_at(age)
            # In a rotation, the index moves first.
            if descriptor is None and not status_of(self._log, age + 1):
                descriptor = self._open_index_at(age + 1)
            if self.is_at(age):
                self._index_descriptor = descriptor
                break
            if descriptor is not None:
                os.close(descriptor)
        return self._index_descriptor

    def _open_index_at(self, age: int) -> int | None:
        try:
            return os.open(index_of(_name(self._log, age)), os.O_RDONLY)
        except FileNotFoundError:
            return None
