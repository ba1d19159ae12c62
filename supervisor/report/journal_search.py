"""Finding records in a long journal without parsing all of it."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import BinaryIO

from ..core.records.journal import AttemptStarted
from ..core.records.journal_format import Record, event_of
from .journal_reader import entry_in, parse

BLOCK = 32 * 1024

#: Gives the texts of which a line must hold one to be parsed. It is asked again for each line.
Marks = Callable[[], Collection[bytes]]


def mark_of(kind: type[Record]) -> bytes:
    return f'"{event_of(kind)}"'.encode()


def newest_first(path: Path, marks: Marks) -> Iterator[Record]:
    """Ends once there are no marks left."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        for _, record in _backwards(file, marks, 0, file.seek(0, os.SEEK_END)):
            yield record


def offset_before(path: Path, attempt: int) -> int:
    """The start of a line shortly before that attempt's first record. Found by bisection, since attempts only go up."""
    low, marks = 0, [mark_of(AttemptStarted)]
    with contextlib.suppress(OSError), open(path, "rb") as file:
        high = file.seek(0, os.SEEK_END)
        while high - low > BLOCK:
            file.seek((low + high) // 2)
            file.readline()
            if (middle := file.tell()) >= high:
                break
            found = _backwards(file, lambda: marks, low, middle)
            starts = ((offset, each.attempt) for offset, each in found if isinstance(each, AttemptStarted))
            offset, number = next(starts, (low, -1))
            low, high = (low, offset) if number >= attempt else (middle, high)
    return low


def _backwards(file: BinaryIO, marks: Marks, start: int, end: int) -> Iterator[tuple[int, Record]]:
    """The records between two line boundaries, each with its offset."""
    size = BLOCK
    while end > start and marks():
        offset = file.seek(max(start, end - size))
        block = file.read(end - offset)
        # The first line may have begun earlier, so it is left for the next block.
        cut = 0 if offset == start else block.find(b"\n", 0, -1) + 1
        if offset > start and not cut:
            size *= 2
            continue
        if any(mark in block for mark in marks()):
            position = offset + len(block) + 1
            for line in reversed(block[cut:].split(b"\n")):
                position -= len(line) + 1
                if any(mark in line for mark in marks()) and (entry := entry_in(line)):
                    yield position, parse(entry)
        end, size = offset + cut, BLOCK
