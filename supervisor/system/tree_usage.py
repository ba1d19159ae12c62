"""The CPU and memory of a rank with its descendants, read without making the rank wait."""

import os
import re
import time
from collections.abc import Collection, Iterable

from msgspec import Struct

from . import procfs

_PAGE, _TICKS_A_SECOND = os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_CLK_TCK")
#: In a process's flags: it has been forked, and has run no other program since.
_FORKED = 0x40
#: Asking for a process's private pages holds up its calls to mmap for some milliseconds a GiB.
_LARGEST_TO_ASK = 2 * 2**30


class Usage(Struct, frozen=True):
    memory: int
    #: Without the pages of files.
    allocated: int
    #: Percent of a core.
    cpu: float
    pids: frozenset[int]


class _Process(Struct, frozen=True):
    pid: int
    parent: int
    #: In ticks since the machine started.
    started: int
    #: With those of the children that it has reaped.
    ticks: int
    is_fork: bool
    #: Resident bytes: anonymous ones, and those of files and shared memory.
    anonymous: int
    mapped: int


class TreeMeter:
    """Follows one rank. A fork's resident set repeats its parent's, so only what is the fork's own is counted."""

    def __init__(self, root: int) -> None:
        self._root = root
        self._seen: dict[tuple[int, int], _Process] = {}
        self._read_at: float | None = None
        #: For each fork: how many of its anonymous bytes it shares, and when the kernel was last asked.
        self._shared: dict[tuple[int, int], tuple[int, float]] = {}

    def read(self, known: Iterable[int]) -> Usage | None:
        """`known` are descendants that may have another parent by now. None if the rank has gone."""
        now, before = time.clock_gettime(time.CLOCK_BOOTTIME), self._seen
        found = _tree([self._root, *known])
        if self._root not in found:
            return None
        self._seen = {(each.pid, each.started): each for each in found.values()}
        # The time of a process that has gone is now its parent's, if that is one of these.
        parents = {each.pid for each in before.values()}
        counted = sum(each.ticks for key, each in before.items() if key in self._seen or each.parent in parents)
        seconds = now - (self._read_at or found[self._root].started / _TICKS_A_SECOND)
        cpu = max(0, sum(each.ticks for each in found.values()) - counted) / _TICKS_A_SECOND / max(seconds, 0.01)
        self._read_at = now
        self._shared = {
            key: self._shared.get(key) or (min(each.anonymous, found.get(each.parent, each).anonymous), 0.0)
            for key, each in self._seen.items()
            if each.is_fork and each.pid != self._root
        }
        own = sum(max(0, each.anonymous - self._shared.get(key, (0,))[0]) for key, each in self._seen.items())
        mapper = max(found.values(), key=lambda each: each.mapped)
        return Usage(own + mapper.mapped, own + _shared_memory_of(mapper.pid), 100 * cpu, frozenset(found))

    def stalest_fork(self, spared: Collection[int]) -> tuple[float, tuple[int, int]] | None:
        """When it was last asked about, and the fork. It is never one of `spared`, nor a large one."""
        small = (key for key in self._shared if key[0] not in spared and self._seen[key].anonymous <= _LARGEST_TO_ASK)
        return min(((self._shared[key][1], key) for key in small), default=None)

    def ask_about(self, fork: tuple[int, int]) -> None:
        """Writing to a shared page makes it private, and only a walk through the fork's pages shows that."""
        sizes = dict(re.findall(rb"(Anonymous|Private_Dirty): +([0-9]+)", procfs.read(f"/proc/{fork[0]}/smaps_rollup")))
        shared = self._shared[fork][0]
        if len(sizes) == 2:
            shared = 1024 * max(0, int(sizes[b"Anonymous"]) - int(sizes[b"Private_Dirty"]))
        self._shared[fork] = shared, time.monotonic()


def _tree(roots: list[int]) -> dict[int, _Process]:
    """Only the children of main threads are looked for, since a rank may have hundreds of threads."""
    found: dict[int, _Process] = {}
    for pid in roots:
        if pid not in found and (process := _read(pid)):
            found[pid] = process
            roots += map(int, procfs.read(f"/proc/{pid}/task/{pid}/children").split())
    return found


def _read(pid: int) -> _Process | None:
    fields = procfs.read(f"/proc/{pid}/stat").rpartition(b") ")[2].split()
    pages = procfs.read(f"/proc/{pid}/statm").split()
    if not (fields and pages):
        return None
    resident, mapped = int(pages[1]) * _PAGE, int(pages[2]) * _PAGE
    ticks, is_fork = sum(map(int, fields[11:15])), bool(int(fields[6]) & _FORKED)
    return _Process(pid, int(fields[1]), int(fields[19]), ticks, is_fork, resident - mapped, mapped)


def _shared_memory_of(pid: int) -> int:
    found = re.search(rb"^RssShmem:\s+([0-9]+)", procfs.read(f"/proc/{pid}/status"), re.MULTILINE)
    return 1024 * int(found[1]) if found else 0
