"""Reads one log from its oldest file on, while it is being written and rotated.

A file's age is the number at the end of its name; the newest file has age 0. A rotation renames the files one at a
time, oldest first, so an age only goes up, and one name is missing meanwhile. The current file stays open, so that
it can still be read after its deletion and its inode cannot be reused.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_MAX_BACKUPS = 1000
#: Finding the next file fails only if a rotation happens meanwhile. After this many tries, leave it to the next read.
_MAX_TRIES = 100


class RotatedLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None

    def read(self) -> Iterator[bytes]:
        """What has been added since the last call."""
        # Bounded, so that a writer that is faster than we are cannot stop us from reading other logs.
        for _ in range(_MAX_BACKUPS + 2):
            # Find the next file before reading this one: if there is one, this one is complete.
            following = self._open_next()
            file, self._file = self._file, following or self._file
            try:
                if file and os.fstat(file.fileno()).st_size < file.tell():
                    file.seek(0)
                while file and (chunk := file.read(2**20)):
                    yield chunk
            finally:
                if file and following:
                    file.close()
            if not following:
                return

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def _open_next(self) -> BinaryIO | None:
        """Opens the oldest file that is newer than the current one."""
        for _ in range(_MAX_TRIES):
            current = self._current_age()
            if current == 0:
                return None
            below = range(current - 1, -1, -1) if current else self._ages()
            if (age := next((each for each in below if self._status(each)), None)) is None:
                return None
            try:
                file = open(self._name(age), "rb", buffering=0)  # noqa: SIM115
            except FileNotFoundError:
                continue
            # Check that no rotation made us skip a file. A skipped file would now be between the two, unless the
            # current one was renamed too.
            is_next = not any(map(self._status, range(age + 1, current or age + 3)))
            if is_next and (self._is_at(self._file, current) if current else self._is_at(file, age)):
                return file
            file.close()
        return None

    def _current_age(self) -> int | None:
        """None if no file is open, or the open one is no longer part of the log."""
        if self._file is None or os.fstat(self._file.fileno()).st_nlink == 0:
            return None
        return next((age for age in range(_MAX_BACKUPS + 1) if self._is_at(self._file, age)), None)

    def _ages(self) -> list[int]:
        """Oldest first."""
        try:
            names = os.listdir(self._path.parent)
        except (FileNotFoundError, NotADirectoryError):
            return []
        found = (re.fullmatch(rf"{re.escape(self._path.name)}(?:\.([0-9]+))?", name) for name in names)
        return sorted((int(each[1] or 0) for each in found if each), reverse=True)

    def _is_at(self, file: BinaryIO | None, age: int) -> bool:
        status = self._status(age)
        return bool(file and status and os.path.samestat(status, os.fstat(file.fileno())))

    def _status(self, age: int) -> os.stat_result | None:
        try:
            return os.stat(self._name(age))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _name(self, age: int) -> str:
        return f"{self._path}.{age}" if age else str(self._path)
