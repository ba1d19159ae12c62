"""Reading one log from its oldest file on, while it is being written and rotated.

A rotation renames the files one at a time, oldest first, so a file's age only ever goes up, and one
name is missing meanwhile. The file in hand stays open: it can be finished after its deletion, and
no other can take its inode.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_MAX_BACKUPS = 1000
#: A look fails only if a rotation runs through it. After this many, the next read goes on.
_MAX_TRIES = 100


class RotatedLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None

    def read(self) -> Iterator[bytes]:
        """What has been added since the last call."""
        # Bounded, so that a writer that is faster than we are does not keep us from the other logs.
        for _ in range(_MAX_BACKUPS + 2):
            # Found first: once a file has a successor, it is complete.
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
        """The oldest file that is newer than the one in hand."""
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
            # An older file would show up between the two, unless the one in hand has moved on as well.
            is_next = not any(map(self._status, range(age + 1, current or age + 3)))
            if is_next and (self._is_at(self._file, current) if current else self._is_at(file, age)):
                return file
            file.close()
        return None

    def _current_age(self) -> int | None:
        """None if there is no file in hand, or it is no longer part of the log."""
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
