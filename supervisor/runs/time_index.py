"""The file beside a log that says when its bytes were read.

It is a list of entries, each of two 64-bit numbers: an offset in the log, and the time of the bytes between the
previous entry's offset and that one. Both only go up, so both can be searched. An entry is written before its bytes,
and the last one may reach beyond the log's end, until the next one corrects it.

A time is in microseconds since 1970. A negative one means that the time is unknown, but no later than its magnitude.
"""

import bisect
import os
import struct
import time
from collections.abc import Callable

ENTRY = struct.Struct("<qq")
SECOND = 10**6

_ENTRIES_IN_A_BLOCK = 256
_LATEST_TIME = 2**56


def index_of(log: str) -> str:
    """It is hidden, so that `cat stdout.log*` gives only output."""
    folder, name = os.path.split(log)
    return f"{folder}/.{name}.times"


def now() -> int:
    return time.time_ns() // 1000


class TimeIndex:
    """Reads one. `descriptor` gives None while there is no file."""

    def __init__(self, descriptor: Callable[[], int | None], log_size: Callable[[], int]) -> None:
        self._descriptor, self._log_size = descriptor, log_size
        #: The block that was read last, and the offset of the first byte that it describes.
        self._ends: tuple[int, ...] = ()
        self._times: tuple[int, ...] = ()
        self._start = 0

    def at(self, offset: int) -> tuple[int, int] | None:
        """The entry for the byte at that offset. None if the index ends earlier, or is damaged there."""
        if not (self._ends and self._start <= offset < self._ends[-1]):
            self._read_block(offset)
        place = bisect.bisect_right(self._ends, offset)
        if place < len(self._ends) and 0 < abs(self._times[place]) < _LATEST_TIME:
            return self._ends[place], self._times[place]
        return None

    def offset_of(self, moment: int) -> int:
        """Of the first byte that may be from that time or later."""
        return self._search(lambda _, time: abs(time) >= moment)[1]

    def _read_block(self, offset: int) -> None:
        size = self._log_size()
        number, _ = self._search(lambda end, _: end > offset)
        first = number - number % _ENTRIES_IN_A_BLOCK
        entries = [each for each in self._read(first, _ENTRIES_IN_A_BLOCK) if each[0] > 0]
        self._ends, self._times = tuple(min(end, size) for end, _ in entries), tuple(time for _, time in entries)
        self._start = self._end_before(first)

    def _search(self, is_reached: Callable[[int, int], bool]) -> tuple[int, int]:
        """The number of the first such entry, and the offset at which its bytes start."""

        def is_past(number: int) -> bool:
            # A machine that loses power can leave zeros at the end of a file.
            return all(end <= 0 or is_reached(end, time) for end, time in self._read(number, 1))

        descriptor = self._descriptor()
        count = 0 if descriptor is None else os.fstat(descriptor).st_size // ENTRY.size
        number = bisect.bisect_left(range(count), True, key=is_past)
        return number, self._end_before(number)

    def _end_before(self, number: int) -> int:
        return max(0, sum(end for end, _ in self._read(number - 1, 1))) if number else 0

    def _read(self, first: int, count: int) -> list[tuple[int, int]]:
        descriptor = self._descriptor()
        data = b"" if descriptor is None else os.pread(descriptor, count * ENTRY.size, first * ENTRY.size)
        return list(ENTRY.iter_unpack(data[: len(data) - len(data) % ENTRY.size]))
