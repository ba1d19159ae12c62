"""The shared memory that the job's processes would have removed, had they not been killed."""

import time
from collections.abc import Sequence

from ...system import shm
from ..processes.children import Tree

_FEWEST_TO_PRUNE = 10_000


class Segments:
    def __init__(self) -> None:
        #: By name, what multiprocessing has made: its inode, and in whose tree.
        self._made: dict[str, tuple[int, Tree]] = {}
        #: When each name was last unregistered. That message can arrive first, if another process sent it.
        self._released: dict[str, float] = {}
        self._prune_at = _FEWEST_TO_PRUNE
        #: Pid -> when it was alive, since torch puts the pid in a segment's name.
        self._lives: dict[int, tuple[float, float]] = {}

    def note_made(self, name: str, inode: int, at: float, tree: Tree) -> None:
        if at > self._released.get(name, 0):
            self._made[name] = inode, tree

    def note_released(self, name: str, at: float) -> None:
        self._made.pop(name, None)
        self._released[name] = max(at, self._released.get(name, 0))
        if len(self._released) > self._prune_at:
            present = shm.names()
            self._released = {name: at for name, at in self._released.items() if name in present}
            self._prune_at = max(_FEWEST_TO_PRUNE, 2 * len(present))

    def note_start(self, pid: int) -> None:
        self._lives[pid] = time.time(), float("inf")

    def note_end(self, pid: int) -> None:
        if pid in self._lives:
            self._lives[pid] = self._lives[pid][0], time.time()

    def reclaim(self, keep: Sequence[str], heard_all: bool) -> list[str]:
        """Call once the processes that made them are gone. Returns the names that were removed."""
        made, lives, self._made, self._lives = self._made, self._lives, {}, {}
        # After a clean finish multiprocessing has removed its own, so what is left was meant to stay.
        orphans = {name: inode for name, (inode, tree) in made.items() if tree.status != 0 or tree.is_killed}
        return shm.remove(shm.made_by_torch(lives) | (orphans if heard_all else {}), keep)
