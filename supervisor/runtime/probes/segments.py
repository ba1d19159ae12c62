"""The shared memory that the job's processes would have removed, had they not been killed."""

import time
from collections.abc import Sequence

from ...system import shm


class Segments:
    def __init__(self) -> None:
        #: Name -> inode, of what multiprocessing has made.
        self._made: dict[str, int] = {}
        #: Pid -> when it was alive, since torch puts the pid in a segment's name.
        self._lives: dict[int, tuple[float, float]] = {}

    def note(self, name: str, inode: int | None) -> None:
        if inode is None:
            self._made.pop(name, None)
        else:
            self._made[name] = inode

    def note_start(self, pid: int) -> None:
        self._lives[pid] = time.time(), float("inf")

    def note_end(self, pid: int) -> None:
        if pid in self._lives:
            self._lives[pid] = self._lives[pid][0], time.time()

    def reclaim(self, keep: Sequence[str]) -> list[str]:
        """Call once their makers are gone. Returns the names that were removed."""
        made, lives, self._made, self._lives = self._made, self._lives, {}, {}
        return shm.remove({**shm.made_by_torch(lives), **made}, keep)
