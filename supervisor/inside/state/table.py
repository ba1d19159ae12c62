"""A table in shared memory, with a row for each rank of a node, so that a commit needs no message.

Each row is written by its rank alone, and the head by the supervisor. Cells are written and read in an order
that makes a half-written row look merely out of date.
"""

from __future__ import annotations

import functools
import mmap
import os
from time import sleep

from .view import View

# The head. The job's view is there only on several nodes.
_MODE, _SERIAL, _JOB_VIEW, _HEAD = 0, 1, 2, 16
# A row. A slot's cell has its step, negated while that is being copied.
POSITION, SLOTS, INTERVAL, STAGE, REFUSAL, STOPPING, OFF, _ROW = 0, 1, 3, 4, 5, 6, 7, 8

#: Modes: as usual; a stop wants the latest step; no copying, since the slots are being read; a rank has failed; off.
RUNNING, FLUSHING, PAUSED, BROKEN, CLOSED = range(5)
_MOST_READS = 100


def size_for(rows: int) -> int:
    return 8 * (_HEAD + rows * _ROW)


class Table:
    def __init__(self, descriptor: int) -> None:
        self._cells = memoryview(mmap.mmap(descriptor, os.fstat(descriptor).st_size)).cast("q")
        self.rows = [self._cells[start : start + _ROW] for start in range(_HEAD, len(self._cells), _ROW)]

    @property
    def mode(self) -> int:
        return self._cells[_MODE]

    def set_mode(self, mode: int) -> None:
        self._cells[_MODE] = mode

    def most(self, column: int) -> int:
        return max(self._cells[_HEAD + column :: _ROW])

    def view_of(self, index: int) -> View:
        row = self.rows[index]
        position, stage = row[POSITION], row[STAGE]
        slots = row[SLOTS], row[SLOTS + 1]
        begun = tuple(abs(step) for step in slots if step)
        safe = tuple(step for step in slots if step > 0)
        return View(max((position, *begun)), begun, safe, row[INTERVAL], stage, row[REFUSAL], row[STOPPING], row[OFF])

    def node_view(self) -> View:
        return functools.reduce(View.merged, map(self.view_of, range(len(self.rows))))

    def publish(self, view: View) -> None:
        """The serial number is odd while the view is being written."""
        numbers = (view.reach, *(*view.viable, 0, 0)[:2], *(*view.safe, 0, 0)[:2], *view[3:])
        self._cells[_SERIAL] += 1
        for offset, number in enumerate(numbers):
            self._cells[_JOB_VIEW + offset] = number
        self._cells[_SERIAL] += 1

    def job_view(self) -> View | None:
        """None if the supervisor has been suspended in the middle of writing it."""
        for _ in range(_MOST_READS):
            serial, numbers = self._cells[_SERIAL], self._cells[_JOB_VIEW : _JOB_VIEW + 10].tolist()
            if serial % 2 == 0 and serial == self._cells[_SERIAL]:
                viable, safe = (tuple(filter(None, numbers[start : start + 2])) for start in (1, 3))
                return View(numbers[0], viable, safe, *numbers[5:])
            sleep(0)
        return None
