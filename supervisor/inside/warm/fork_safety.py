"""What a process must not have if ranks are to be forked from it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from ..compat.torch.state import parent_used_cuda

# pyarrow's allocator starts this one. It only gives memory back early, and jemalloc goes on without it after a fork.
_HARMLESS_THREADS = ("jemalloc_bg_thd\n",)
_HARMLESS_FILES = ("/dev/null", "/dev/urandom")


class ForkSafety:
    """Compares the process with its earlier state. Each problem is reported once."""

    def __init__(self) -> None:
        self._descriptors = _descriptors()
        self._threads = set(os.listdir("/proc/self/task"))
        self._mapped = shared_libraries()
        self._shared_memory = _shared_memory()

    def new_problem(self) -> str | None:
        before, self._descriptors = self._descriptors, _descriptors()
        for _, target in self._descriptors.items() - before.items():
            if target not in _HARMLESS_FILES and ".so" not in os.path.basename(target):
                return f"it holds {target} open"
        if self._new_threads():
            # BLAS stops its threads for a fork.
            in_a_fork(lambda: False)
            if started := self._new_threads():
                self._threads |= started
                return "it starts threads"
        return None

    def has_new_shared_memory(self) -> bool:
        """This also finds multiprocessing's semaphores, which have no descriptor."""
        return not _shared_memory() <= self._shared_memory

    def new_shared_libraries(self) -> list[str]:
        before, self._mapped = self._mapped, shared_libraries()
        return sorted(self._mapped - before)

    def _new_threads(self) -> set[str]:
        started = set(os.listdir("/proc/self/task")) - self._threads
        return {thread for thread in started if _name_of(thread) not in (None, *_HARMLESS_THREADS)}


def has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def has_touched_cuda() -> bool:
    """Some uses of CUDA show only in a fork."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda is not None and in_a_fork(lambda: cuda.is_initialized() or parent_used_cuda(cuda))


def in_a_fork(question: Callable[[], object]) -> bool:
    if (child := os.fork()) == 0:
        try:
            os._exit(int(bool(question())))
        finally:
            os._exit(1)
    return bool(os.waitpid(child, 0)[1])


def shared_libraries() -> set[str]:
    with open("/proc/self/maps", "rb") as maps:
        return {os.fsdecode(line[line.index(b"/") : -1]) for line in maps if b" r-xp " in line and b".so" in line}


def _shared_memory() -> set[bytes]:
    with open("/proc/self/maps", "rb") as maps:
        return {line for line in maps if b" rw-s " in line}


def _name_of(thread: str) -> str | None:
    try:
        with open(f"/proc/self/task/{thread}/comm") as name:
            return name.read()
    except OSError:
        return None


def _descriptors() -> dict[str, str]:
    links = {}
    for number in os.listdir("/proc/self/fd"):
        try:
            links[number] = os.readlink(f"/proc/self/fd/{number}")
        except OSError:
            continue  # The descriptor that `listdir` used.
    return links
