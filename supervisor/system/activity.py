"""Whether the processes of a tree are computing or moving data."""

import re

from msgspec import Struct

from . import procfs

# Well above what a loop uses that only sleeps and polls for a file. A tick is 10 ms.
_MIN_TICKS, _MIN_BYTES = 5, 64 * 1024


class Activity(Struct, frozen=True):
    """Total CPU ticks and bytes read or written, including those of reaped children."""

    ticks: int
    moved: int

    def shows_work_since(self, earlier: "Activity") -> bool:
        return self.ticks - earlier.ticks >= _MIN_TICKS or self.moved - earlier.moved >= _MIN_BYTES


def activity_of(root: int) -> Activity:
    ticks = moved = 0
    for process in procfs.trees([root]):
        ticks += sum(map(int, procfs.read(f"/proc/{process.pid}/stat").rpartition(b") ")[2].split()[11:15]))
        moved += sum(map(int, re.findall(rb"[rw]char: ([0-9]+)", procfs.read(f"/proc/{process.pid}/io"))))
    return Activity(ticks, moved)
