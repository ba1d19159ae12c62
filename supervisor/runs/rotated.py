"""Reads the bytes of one log, forwards or backwards, while it is being written and rotated."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from .log_part import MAX_BACKUPS, LogPart, OpenParts, status_of

#: Finding the next file fails only if a rotation happens meanwhile. After this many tries, leave it to the next read.
_MAX_TRIES = 100
_BACKWARD_BLOCK = 16 * 1024


class RotatedLog:
    """It has a position, which at first is the start of the oldest file."""

    def __init__(self, path: Path, open_parts: OpenParts) -> None:
        self._path = str(path)
        self._open_parts = open_parts
        self._part: LogPart | None = None
        self._offset = 0
        #: The bytes from the position to where the log ended at `go_to_end`.
        self._gone_back = 0
        self._stops_at_that_end = False
        #: On the way back: the bytes just before the position, and some after it.
        self._block, self._block_offset = b"", 0

    def read(self, size: int) -> Iterator[tuple[LogPart, int, bytes]]:
        """What follows the position, in chunks of that size at most, each with its file and offset."""
        self._block = b""
        if self._part and self._part.ends_the_log_at(self._offset):
            return
        # Bounded, so that a writer that is faster than we are cannot stop us from reading other logs.
        for _ in range(MAX_BACKUPS + 2):
            # Find the next file before reading this one: if there is one, this one is complete.
            following = self._open_next()
            if part := self._part:
                yield from self._read_part(part, size)
            if not following:
                return
            self._move_to(following, 0)

    def close(self) -> None:
        if self._part:
            self._part.close()

    def go_to_end(self, and_stop_there: bool = False) -> None:
        self._stops_at_that_end = and_stop_there
        for _ in range(_MAX_TRIES):
            if not (ages := self._ages()):
                return
            if part := self._open(ages[-1]):
                self._move_to(part, part.size())
                return

    def time_before(self) -> int | None:
        """Of the byte before the position. None at the start of the log."""
        part = self._part_before()
        return part.time_at(self._offset - 1)[1] if part else None

    def go_back_a_line(self) -> None:
        self._go_back_to(self._offset - 1)
        self.go_to_line_start()

    def go_back_in_time(self, moment: int) -> None:
        """To the first line that may have ended at that time or later."""
        while (part := self._part_before()) and abs(part.time_at(self._offset - 1)[1]) >= moment:
            offset = part.offset_of(moment)
            # Only a damaged index gives a later offset.
            self._go_back_to(offset if offset < self._offset else 0)
        if self._gone_back:
            self.go_to_line_start()
        self._block = b""

    def go_to_line_start(self) -> None:
        while part := self._part_before():
            if not 0 < self._offset - self._block_offset <= len(self._block):
                self._block_offset = max(0, self._offset - _BACKWARD_BLOCK)
                self._block = part.read(self._block_offset, self._offset - self._block_offset)
            after_newline = self._block.rfind(b"\n", 0, self._offset - self._block_offset) + 1
            self._go_back_to(self._block_offset + after_newline)
            if after_newline:
                return

    def _go_back_to(self, offset: int) -> None:
        self._gone_back += self._offset - offset
        self._offset = offset

    def _part_before(self) -> LogPart | None:
        """From the start of a file, it moves to the end of the one before."""
        while self._part and self._offset == 0:
            self._block = b""
            if not (older := self._open_previous(self._part)):
                return None
            self._move_to(older, older.size())
        return self._part

    def _read_part(self, part: LogPart, size: int) -> Iterator[tuple[LogPart, int, bytes]]:
        if part.size() < self._offset:
            self._offset = 0
        while chunk := part.read(self._offset, min(size, self._gone_back) if self._stops_at_that_end else size):
            self._offset += len(chunk)
            self._gone_back -= len(chunk)
            yield part, self._offset - len(chunk), chunk

    def _move_to(self, part: LogPart, offset: int) -> None:
        self.close()
        self._part, self._offset = part, offset

    def _open_next(self) -> LogPart | None:
        """Opens the oldest file that is newer than the current one."""
        for _ in range(_MAX_TRIES):
            current = self._part.age() if self._part else None
            if current == 0:
                return None
            below = range(current - 1, -1, -1) if current else self._ages()
            if (age := next(filter(self._exists, below), None)) is None:
                return None
            if not (part := self._open(age)):
                continue
            # Check that no rotation made us skip a file. A skipped file would now be between the two, unless the
            # current one was renamed too.
            is_next = not any(map(self._exists, range(age + 1, current or age + 3)))
            if is_next and (self._part.is_at(current) if self._part and current else part.is_at(age)):
                return part
            part.close()
        return None

    def _open_previous(self, later: LogPart) -> LogPart | None:
        for _ in range(_MAX_TRIES):
            if (current := later.age()) is None:
                return None
            part = self._open(current + 1) or self._open(current + 2)
            if later.is_at(current):
                return part
            if part:
                part.close()
        return None

    def _open(self, age: int) -> LogPart | None:
        try:
            return LogPart(self._path, age, self._open_parts)
        except FileNotFoundError:
            return None

    def _exists(self, age: int) -> bool:
        return status_of(self._path, age) is not None

    def _ages(self) -> list[int]:
        """Oldest first."""
        folder, own_name = os.path.split(self._path)
        try:
            names = os.listdir(folder)
        except (FileNotFoundError, NotADirectoryError):
            return []
        found = (re.fullmatch(rf"{re.escape(own_name)}(?:\.([0-9]+))?", name) for name in names)
        return sorted((int(each[1] or 0) for each in found if each), reverse=True)
