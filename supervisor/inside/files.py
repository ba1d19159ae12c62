"""The script's open files, for when Python's own finalization may never reach them."""

from __future__ import annotations

import _io
import fcntl
import gc
import os
import sys
from stat import S_ISREG
from types import FunctionType, GeneratorType

from .disguise import quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PLAIN = (_io.TextIOWrapper, _io.BufferedWriter, _io.BufferedRandom)


def flush_all() -> None:
    for file in [each for each in gc.get_objects() if type(each) in _PLAIN]:
        quietly(file.flush)


def has_native_writer() -> bool:
    """Whether a file is open for writing that Python has no object for. HDF5, say, flushes only on a full exit."""
    known = {each.fileno() for each in gc.get_objects() if type(each) is _io.FileIO and not each.closed}
    for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - known - {0, 1, 2}:
        try:
            status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
            in_memory = os.readlink(f"/proc/self/fd/{descriptor}").startswith("/dev/shm/")
        except OSError:
            continue
        if S_ISREG(status.st_mode) and status.st_nlink and flags & (os.O_WRONLY | os.O_RDWR) and not in_memory:
            return True
    return False


def run_destructors() -> None:
    """The `__del__` methods written in Python, and the `finally` blocks of suspended generators."""
    objects = gc.get_objects()
    for each in [each for each in objects if type(each) is GeneratorType and each.gi_frame and not each.gi_running]:
        quietly(each.close)
    destructors = {kind: _own_destructor(kind) for kind in set(map(type, objects))}
    for each in objects:
        if destructor := destructors[type(each)]:
            quietly(destructor, each)


def _own_destructor(kind: type) -> Any:
    found: Any = next((vars(base)["__del__"] for base in kind.__mro__ if "__del__" in vars(base)), None)
    is_python = type(found) is FunctionType
    return found if is_python and not str(found.__module__).startswith(("torch.", "_rankwarden")) else None


def close_all() -> None:
    """Outer layers first, since a compressed file writes its trailer to the one below."""
    flush_all()
    kinds: set[type] = {*_subclasses(_io._IOBase), *_archive_types()}
    standard = {id(layer) for stream in (sys.__stdout__, sys.__stderr__) for layer in _layers(stream)}
    files: list[Any] = [each for each in gc.get_objects() if type(each) in kinds and id(each) not in standard]
    for file in sorted(files, key=_depth):
        # Closing a reader waits for whichever thread is blocked in it.
        if not isinstance(file, _io.BufferedReader):
            quietly(file.close)
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream:
            quietly(stream.flush)
    if ctypes := sys.modules.get("ctypes"):
        ctypes.CDLL(None).fflush(None)


def _depth(file: object) -> int:
    if isinstance(file, _io.TextIOWrapper):
        return 0
    return 3 if isinstance(file, _io.FileIO) else 2 if isinstance(file, _PLAIN) else 1


def _layers(stream: Any) -> list[object]:
    buffer = getattr(stream, "buffer", None)
    return [stream, buffer, getattr(buffer, "raw", None)]


def _archive_types() -> list[type]:
    return _subclasses(sys.modules["zipfile"].ZipFile) if "zipfile" in sys.modules else []


def _subclasses(root: type) -> list[type]:
    found = [root]
    for kind in found:
        found += type.__subclasses__(kind)
    return found
