"""Reads process information from /proc. To tell whether a process is the job's, see `descendants.py`."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable

from msgspec import Struct

from .shortage import with_spare_descriptor

_CHUNK = 2**16


class ProcessInfo(Struct, frozen=True):
    """A process as /proc showed it. Its pid and start time together are never reused."""

    pid: int
    started: int
    parent: int
    session: int
    state: str
    name: str

    @property
    def identity(self) -> tuple[int, int]:
        return self.pid, self.started


def read(path: str) -> bytes:
    """The contents of a /proc file, or b"" if its process has gone or we may not read it."""

    def read_all() -> bytes:
        # `open` would double the system calls.
        descriptor, data = os.open(path, os.O_RDONLY), b""
        try:
            while chunk := os.read(descriptor, _CHUNK):
                data += chunk
        finally:
            os.close(descriptor)
        return data

    try:
        return with_spare_descriptor(read_all)
    except OSError:
        return b""


def names_in(folder: str) -> list[str]:
    try:
        return with_spare_descriptor(lambda: os.listdir(folder))
    except OSError:
        return []


def info_of(pid: int) -> ProcessInfo | None:
    head, _, tail = read(f"/proc/{pid}/stat").rpartition(b") ")
    if not tail:
        return None
    fields = tail.split()
    name = head.partition(b"(")[2].decode(errors="replace")
    return ProcessInfo(pid, int(fields[19]), int(fields[1]), int(fields[3]), fields[0].decode(), name)


def child_lister() -> Callable[[int], list[int]]:
    """Returns a function that lists a process's children. It may use a snapshot, so get a new one for each walk."""
    if os.path.exists("/proc/thread-self/children"):
        return _listed_children
    # Some kernels lack the `children` files. Then scan all processes once for the whole walk.
    by_parent = defaultdict(list)
    for seen in filter(None, (info_of(int(name)) for name in names_in("/proc") if name.isdigit())):
        by_parent[seen.parent].append(seen.pid)
    return by_parent.__getitem__


def _listed_children(pid: int) -> list[int]:
    threads = names_in(f"/proc/{pid}/task")
    return [int(child) for thread in threads for child in read(f"/proc/{pid}/task/{thread}/children").split()]


def trees(roots: Iterable[int], descend: Callable[[ProcessInfo], bool] = lambda _: True) -> list[ProcessInfo]:
    """The roots and their descendants, parents first."""
    children_of = None
    found = [seen for pid in roots if (seen := info_of(pid))]
    for parent in found:
        if descend(parent):
            children_of = children_of or child_lister()
            children = filter(None, map(info_of, children_of(parent.pid)))
            # A pid may have been reused between listing it and reading its stat file.
            found.extend(child for child in children if child.parent == parent.pid)
    return found


def command_line(pid: int) -> list[str]:
    return [os.fsdecode(part) for part in read(f"/proc/{pid}/cmdline").rstrip(b"\0").split(b"\0") if part]


def environment(pid: int) -> dict[str, str]:
    """As it was when the process began its program."""
    entries = os.fsdecode(read(f"/proc/{pid}/environ")).split("\0")
    return dict(entry.partition("=")[::2] for entry in entries if entry)


def link(pid: int, name: str) -> str:
    """Where `exe` or `fd/N` of a process points."""
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return ""


def catches(pid: int, signum: int) -> bool:
    return _in_signal_set(pid, b"SigCgt:", signum)


def ignores(pid: int, signum: int) -> bool:
    return _in_signal_set(pid, b"SigIgn:", signum)


def _in_signal_set(pid: int, field: bytes, signum: int) -> bool:
    mask = read(f"/proc/{pid}/status").partition(b"\n" + field)[2].split()
    return bool(mask and int(mask[0], 16) >> (signum - 1) & 1)
